"""`ReferenceTrainer`: the base of tasks that compare the model with itself before training."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ..config.errors import ConfigError
from ..data.batches import IGNORED_LABEL, to_device
from ..data.combinations import datasets_in
from ..data.iteration import is_stream
from ..errors import TrainingError
from ..tensors import map_tensors
from .trainer import LMTrainer

_Source = Literal["adapters off", "stored scores", "frozen copy"]
_ADAPTER_WEIGHTS = ("lora_", "modules_to_save", "trainable_tokens")


class _FixReference:
    """Fixes the reference before the first update, and notes weights that are loaded earlier."""

    def pre_epoch_callback(self, trainer: "ReferenceTrainer") -> None:
        if trainer.global_step == 0 and trainer.uses_reference():
            trainer.score_reference()

    def post_load_weights_callback(self, trainer: "ReferenceTrainer") -> None:
        trainer._has_loaded_weights = True


class ReferenceTrainer(LMTrainer):
    """An `LMTrainer` with a reference: the model as it was before the first update.

    If only new adapters train, the reference is the model with those switched off. Otherwise it is
    the data's scores, which checkpoints keep, or a frozen copy for a stream or with
    `reference_is_live`.
    """

    callbacks = [_FixReference]
    keeps_dropout = False
    reference_is_live: ClassVar[bool] = False
    """Whether the task needs more than a sum for each sequence of its data, as samples do."""

    _has_loaded_weights = False
    __source: _Source | None = None
    __frozen: nn.Module | None = None

    def uses_reference(self) -> bool:
        """Override this if some settings need no reference, so that they do not pay for one."""
        return True

    def reference_log_probabilities(
        self, batch: Mapping[str, Any], *, per_token: bool = False, temperature: float = 1.0
    ) -> Tensor:
        """As `log_probabilities`, under the reference and without gradients."""
        if not self.reference_is_live and (per_token or temperature != 1):
            raise ConfigError(
                f"Stored scores have no tokens or temperature. Set reference_is_live = True in "
                f"{type(self).__name__}."
            )
        score = functools.partial(
            self.log_probabilities, batch, per_token=per_token, temperature=temperature
        )
        if (
            self.__source is None
            and self.global_step
            and _only_adapters_train(self.unwrapped_model)
        ):
            self.__source = "adapters off"  # any other would be in the checkpoint
        with _without_gradients(self.device):
            if self.__source == "adapters off":
                with _adapters_off(self.unwrapped_model):
                    return score()
            if self.__source == "frozen copy":
                return score(self.__frozen)
            if (stored := self.__scores.look_up(self.__keys(batch))) is not None:
                return to_device(stored.view(batch["labels"].shape[:-1]), self.device)
            self.__refuse_unless_untrained()
            return score()

    def score_reference(self) -> None:
        """Make the model as it is now the reference. Training does this before its first update."""
        model, self.__scores.by_key = self.unwrapped_model, {}
        if _only_adapters_train(model) and self.__equals_model(model, _adapters_off(model)):
            self.__source = "adapters off"
        elif "reference" not in self.state_dict():
            raise ConfigError(
                f"{type(self).__name__}.state_dict() leaves out the reference, so a resume would "
                "lose it. Add super().state_dict() to it, and call super().load_state_dict()."
            )
        elif self.reference_is_live or any(map(is_stream, self.__loaders())):
            self.__use_frozen_copy()
            if not self.__equals_model(self.__frozen, contextlib.nullcontext()):
                raise ConfigError(
                    f"The reference is a frozen copy of {self.config.model}, but the model differs "
                    "from that before training. Export its weights, and name the export as `model`."
                )
        else:
            self.__store_scores()

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self.__scores.state_dict() | {"source": self.__source}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "reference" not in state:
            return
        self.__scores.load_state_dict(state["reference"])
        source = "stored scores" if self.__scores.by_key else None
        self.__source = state["reference"].get("source", source)
        if self.__source == "frozen copy":
            self.__use_frozen_copy()

    @functools.cached_property
    def __scores(self) -> "StoredScores":
        return StoredScores()

    def __use_frozen_copy(self) -> None:
        if self.__frozen is None:
            self.__frozen = self.load_frozen()
        self.__source = "frozen copy"

    def __equals_model(self, other: Any, state: contextlib.AbstractContextManager[None]) -> bool:
        """Whether `other`, within `state`, scores as the model does. All processes agree on it."""
        probe = self._runner.probe
        with probe.running(self.unwrapped_model):
            ours = self.log_probabilities(probe.batch, self.unwrapped_model, per_token=True)
            with state:
                theirs = self.log_probabilities(probe.batch, other, per_token=True)
        return all(self.gather(torch.allclose(ours, theirs, rtol=0, atol=1e-5)))

    def __loaders(self) -> list[Any]:
        evaluated = self.eval_dataloader
        sets = evaluated.values() if isinstance(evaluated, Mapping) else [evaluated]
        return [loader for loader in (self.train_dataloader, *sets) if loader is not None]

    def __store_scores(self) -> None:
        self.report("Scoring the data with the untrained model, which is the reference.")
        # A score's last bits depend on its batch. The training data goes last, so that a row that
        # is also evaluated trains as it would without that.
        for loader in reversed(self.__loaders()):
            for share in self.gather(self.__score_own_share(loader)):
                self.__scores.by_key.update(share)
        self.__source = "stored scores"

    def __score_own_share(self, loader: Any) -> dict[int, float]:
        scores: dict[int, float] = {}
        with self._runner.probe.running(self.unwrapped_model):
            for batch in self.__own_share(loader):
                moved = map_tensors(lambda tensor: tensor.to(self.device), batch)
                found = self.log_probabilities(moved).flatten().tolist()
                scores.update(zip(self.__keys(batch), found, strict=True))
        return scores

    def __own_share(self, loader: Any) -> Iterable[dict[str, Tensor]]:
        size = self.config.batch_size
        for dataset in datasets_in(loader.dataset):
            for start in range(self.data_rank * size, len(dataset), self.data_size * size):
                rows = range(start, min(start + size, len(dataset)))
                yield loader.collate_fn([dataset[row] for row in rows])

    def __keys(self, batch: Mapping[str, Tensor]) -> list[int]:
        ids, labels = (self.on_host(batch[key]).flatten(0, -2) for key in ("input_ids", "labels"))
        return _sequence_keys(ids, labels)

    def __refuse_unless_untrained(self) -> None:
        """With no other source, only a model that has not moved can be its own reference."""
        if self.global_step:
            raise TrainingError(
                "There is no reference for this batch: it was not in the data when the run began, "
                "or a callback changed its tokens. Start again with all the data, change rows in "
                "pre-process-data, or add LoRA, whose reference is always at hand."
            )
        if self._has_loaded_weights and not self.is_running:
            raise TrainingError(
                "The reference of the loaded weights is not known. To evaluate a run, resume it or "
                "load() its checkpoint. To compare the weights with the model that the config "
                "names, pass the rows as eval_data and call score_reference() before "
                "load_weights()."
            )


class StoredScores:
    """What the model gave each sequence before it was trained.

    A score is found by its sequence's tokens, so data that has changed since finds none.
    """

    def __init__(self) -> None:
        self.by_key: dict[int, float] = {}

    def look_up(self, keys: Iterable[int]) -> Tensor | None:
        scores = [self.by_key.get(key) for key in keys]
        return None if None in scores else torch.tensor(scores)

    def state_dict(self) -> dict[str, Any]:
        keys, scores = list(self.by_key), list(self.by_key.values())
        return {"keys": torch.tensor(keys, dtype=torch.int64), "scores": torch.tensor(scores)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.by_key = dict(zip(state["keys"].tolist(), state["scores"].tolist(), strict=True))


def _sequence_keys(input_ids: Tensor, labels: Tensor) -> list[int]:
    """A number for each sequence, whatever padding follows it. The tensors are on the host."""
    ends = ((labels != IGNORED_LABEL) * torch.arange(1, labels.shape[1] + 1)).amax(1).tolist()
    keys = []
    for both, end in zip(torch.stack([input_ids, labels], 2).numpy(), ends, strict=True):
        digest = hashlib.blake2b(both[:end].tobytes(), digest_size=8).digest()
        keys.append(int.from_bytes(digest, "little", signed=True))
    return keys


def _only_adapters_train(model: Any) -> bool:
    """Whether the model with its adapters switched off stays the same, however long it trains."""
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    return hasattr(model, "disable_adapter") and all(
        any(part in name for part in _ADAPTER_WEIGHTS) for name in trained
    )


@contextlib.contextmanager
def _adapters_off(model: Any) -> Iterator[None]:
    """The model without its adapters, for a while."""
    if not _only_adapters_train(model):
        raise TrainingError(
            "The reference is the model without its adapters, but other weights have been thawed "
            "since training began. Thaw them before it begins."
        )
    before = [(weight, weight.requires_grad) for weight in model.parameters()]
    try:
        with model.disable_adapter():
            yield
    finally:  # peft thaws all adapters as it switches them on, also those that the user froze
        for weight, trains in before:
            weight.requires_grad = trains


@contextlib.contextmanager
def _without_gradients(device: torch.device) -> Iterator[None]:
    """Autocast must not keep the weights that it casts here, for a pass that needs gradients."""
    kind = device.type
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    with torch.no_grad(), torch.autocast(kind, dtype, enabled, cache_enabled=False):
        yield
