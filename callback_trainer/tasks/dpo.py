"""The `dpo` trainer."""

import functools
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor
from torch.utils.data import DataLoader

from ..config.errors import ConfigError
from ..data.batches import to_device
from ..errors import TrainingError
from ..lm.config import CausalLMConfig
from ..lm.data.corpus import in_chunks
from ..lm.data.pairs import FORMS, Pairs, as_completions, pad_pairs
from ..lm.data.token_file import pad_batch
from ..lm.reference import ReferenceScores, only_new_adapters_train, remove_dropout, sequence_keys
from ..lm.trainer import CausalLMTrainer
from ..randomness import preserved_randomness

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class DPOConfig(CausalLMConfig):
    """The settings of `dpo`: those of `causal-lm`, and `beta`."""

    beta: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.1
    """The higher it is, the closer the model stays to its reference."""

    @model_validator(mode="after")
    def _no_packing(self) -> "DPOConfig":
        if self.packing:
            raise ValueError("dpo compares whole answers, which it does not pack. Remove packing.")
        return self


class _ScoreReference:
    """Has the trainer score its data before the first update."""

    def pre_epoch_callback(self, trainer: "DPOTrainer") -> None:
        if trainer.global_step == 0:
            trainer.score_reference()


class DPOTrainer(CausalLMTrainer):
    """Direct preference optimisation. The reference is the model as it was before training."""

    name = "dpo"
    config: DPOConfig
    callbacks = [_ScoreReference]
    row_forms = FORMS
    loss_is_per_token = False

    __came_with_adapters = False

    def process_data(self, rows: Iterable[Mapping[str, Any]], split: str) -> Any:
        answers = (answer for row in rows for answer in as_completions(row))
        examples = (example for chunk in in_chunks(answers) for example in self.tokenize(chunk))
        return Pairs(examples, self.max_length, self.token_store)

    def create_dataloader(self, dataset: Any, split: str) -> DataLoader[Any]:
        loader = super().create_dataloader(dataset, split)
        if getattr(loader.collate_fn, "func", None) is pad_batch:
            loader.collate_fn = functools.partial(pad_pairs, pad=loader.collate_fn)
        return loader

    def create_model(self) -> Any:
        model = super().create_model()
        self.__came_with_adapters = hasattr(model, "peft_config")
        remove_dropout(model)
        return model

    def batch_weight(self, batch: Any) -> float | Tensor:
        return len(batch["input_ids"])

    def loss(self, batch: Any) -> Tensor:
        reference = self.__reference(batch)
        rewards = self.config.beta * (self.log_probabilities(batch) - reference)
        margins = rewards[:, 0] - rewards[:, 1]
        self.record("preferred", (margins > 0).float().mean())
        self.record("margin", margins.detach().mean())
        return -F.logsigmoid(margins).mean()

    def predict_step(self, batch: Any) -> Any:
        """For each pair, the log-probabilities of its chosen and its rejected answer."""
        return self.log_probabilities(batch)

    # The reference

    def score_reference(self) -> None:
        """Score all pairs with the model as it is now. LoRA needs none: it can be switched off."""
        if self.__can_switch_off:
            return
        evaluated = self.eval_dataloader
        loaders = [self.train_dataloader]
        loaders += evaluated.values() if isinstance(evaluated, Mapping) else [evaluated]
        self.report("Scoring all pairs with the untrained model, which is the reference.")
        scores: dict[int, float] = {}
        dtype = _AUTOCAST.get(self.config.mixed_precision)
        with (
            torch.no_grad(),
            torch.autocast(self.device.type, dtype, enabled=dtype is not None),
            preserved_randomness(self.device),
        ):
            for loader in loaders:
                for batch in self.__own_share(loader):
                    moved = {key: tensor.to(self.device) for key, tensor in batch.items()}
                    found = self.log_probabilities(moved).flatten().tolist()
                    scores.update(zip(self.__keys(batch), found, strict=True))
        for share in self.gather(scores):
            self.__scores.by_key.update(share)

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self.__scores.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "reference" in state:
            self.__scores.load_state_dict(state["reference"])

    @functools.cached_property
    def __scores(self) -> ReferenceScores:
        return ReferenceScores()

    @property
    def __can_switch_off(self) -> bool:
        return not self.__came_with_adapters and only_new_adapters_train(self.unwrapped_model)

    def __own_share(self, loader: Any) -> Iterable[dict[str, Tensor]]:
        if loader is None:
            return
        if not hasattr(loader.dataset, "__len__"):
            raise ConfigError("dpo needs data with a length, to score it first. Or add LoRA.")
        size, count = self.config.batch_size, len(loader.dataset)
        for start in range(self.data_rank * size, count, self.data_size * size):
            rows = range(start, min(start + size, count))
            yield loader.collate_fn([loader.dataset[row] for row in rows])

    def __keys(self, batch: Mapping[str, Tensor]) -> list[int]:
        ids, labels = (self.on_host(batch[key]).flatten(0, 1) for key in ("input_ids", "labels"))
        return sequence_keys(ids, labels)

    @torch.no_grad()
    def __reference(self, batch: Mapping[str, Tensor]) -> Tensor:
        if self.__can_switch_off:
            model: Any = self.unwrapped_model
            with model.disable_adapter():
                return self.log_probabilities(batch)
        scores = self.__scores.look_up(self.__keys(batch))
        if scores is not None:
            return to_device(scores.view(-1, 2), self.device)
        if self.global_step == 0:
            return self.log_probabilities(batch)
        raise TrainingError(
            "dpo has no reference for this batch: it was not in the data when the run began, or a "
            "callback changed its tokens. Start again with all the data, change rows in "
            "pre-process-data, or add LoRA, whose reference is always at hand."
        )
