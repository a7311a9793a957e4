"""What the toolkit assumes of a language model, measured in a few passes of a few tokens."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.language_models import attention_kernel, replaced_loss_function
from ..data.batches import IGNORED_LABEL, to_device
from ..randomness import preserved_randomness
from .loss.hidden_states import head_can_be_called_apart, inner_model
from .loss.layout import HostBatch
from .loss.lean import FastPaths, LeanLoss
from .loss.log_probs import OwnLoss, Traits, flattened, label_losses, model_inputs
from .loss.packed_attention import only_attends
from .model import padding_token

_LENGTH, _SHARED, _SHORT = 8, 4, 5
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Probe:
    """Three short rows, and the means to run a model on them without leaving a trace.

    The second row begins as the first does and then differs. The third is shorter, and padded.
    """

    def __init__(
        self, tokens: Iterable[int], padding: int, device: torch.device, half: torch.dtype | None
    ) -> None:
        """`tokens` should differ from each other. `half` is the dtype of mixed precision."""
        self.device, self._half = device, half
        ids = torch.tensor([*itertools.islice(itertools.cycle(tokens), 3 * _LENGTH)]).view(3, -1)
        ids[1, :_SHARED] = ids[0, :_SHARED]
        mask = torch.ones_like(ids)
        ids[2, _SHORT:], mask[2, _SHORT:] = padding, 0
        labels = ids.masked_fill(mask == 0, IGNORED_LABEL)
        labels[:, 0] = IGNORED_LABEL
        self.inputs = {
            "input_ids": to_device(ids, device),
            "attention_mask": to_device(mask, device),
        }
        self.labels = to_device(labels, device)

    @classmethod
    def from_data(
        cls, datasets: Iterable[Any], tokenizer: Any, device: torch.device, mixed_precision: str
    ) -> "Probe":
        """With the tokens of the first examples, and others of the tokenizer if those are few."""
        tokens: list[int] = []
        for dataset in datasets:
            # Reading a stream would use it up, and a dataset of the user's may do anything.
            for index in range(min(4, len(dataset)) if hasattr(dataset, "counts") else 0):
                item = dataset[index]
                tokens += (item if isinstance(item, dict) else item[0])["input_ids"].tolist()
        tokens += range(min(len(tokenizer), 256))
        special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        ordinary = [token for token in dict.fromkeys(tokens) if token not in special]
        return cls(ordinary or tokens, padding_token(tokenizer), device, _HALF.get(mixed_precision))

    @property
    def batch(self) -> dict[str, Tensor]:
        return self.inputs | {"labels": self.labels}

    @contextlib.contextmanager
    def running(self, model: nn.Module, training: bool = False) -> Iterator[None]:
        """In the run's precision and without gradients. No mode, buffer or generator changes."""
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if training else []
        autocast = torch.autocast(
            self.device.type, self._half, enabled=self._half is not None, cache_enabled=False
        )
        with torch.no_grad(), autocast, preserved_randomness(self.device), in_mode(model, training):
            try:
                yield
            finally:
                for buffer, values in buffers:
                    buffer.copy_(values)

    def rounding(self, model: nn.Module, logits: Tensor) -> float:
        """The largest `gap` between two results from these logits that rounding can explain."""
        dtypes = {self._half, *(p.dtype for p in model.parameters())}
        if self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)  # which has as many bits after the point
        coarse = [8 * torch.finfo(half).eps for half in _HALF.values() if half in dtypes]
        return max([1e-4, *coarse]) * gap(logits, torch.zeros_like(logits))


def gap(one: Tensor, other: Tensor) -> float:
    """The root of the mean squared difference. It leaves out the logits of banned tokens."""
    differences = torch.where(one.abs() < 1e4, one.float() - other.float(), 0)
    return float(differences.square().mean().sqrt())


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """In training or evaluation mode. Afterwards each module is in the mode that it had."""
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:  # parents come first
            if module.training != was_training:
                module.train(was_training)


def measure(model: Any, probe: Probe, lean: Callable[[FastPaths], LeanLoss] | None) -> Traits:
    """`lean` makes the model's lean loss, if that is wanted."""
    with probe.running(model):
        logits = model(**probe.inputs, use_cache=False).logits[:, -_LENGTH:]
    rounding = probe.rounding(model, logits)
    if gap(logits[0, :_SHARED], logits[1, :_SHARED]) > rounding:
        return Traits(sees_ahead=True)
    with probe.running(model):
        short = {key: rows[2:, :_SHORT] for key, rows in probe.inputs.items()}
        alone = model(**short, use_cache=False).logits[0, -_SHORT:]
    sees_padding = gap(logits[2, :_SHORT], alone) > rounding
    traits = Traits(sees_padding=sees_padding, own_loss=_own_loss(model, probe))
    if lean is None or sees_padding or traits.own_loss in ("more", "unknown"):
        return traits
    if not _calls_loss_function(model, probe):
        return traits
    expected = label_losses(logits, probe.labels)

    def works(paths: FastPaths, batch: dict[str, Tensor], expected: Tensor) -> bool:
        shares = paths.shared_sequences
        with probe.running(model):
            found = lean(paths).per_token(HostBatch(batch, Tensor.cpu))
        stayed_on = found is not None and paths.shared_sequences == shares
        return stayed_on and gap(found, expected) <= rounding + 1e-6  # type: ignore[arg-type]

    traits.paths.headless = works(FastPaths(headless=True), probe.batch, expected)
    if traits.paths.headless and only_attends(inner_model(model)):
        positions = torch.arange(_LENGTH, device=probe.device).expand(3, -1)
        columns = {"input_ids": probe.inputs["input_ids"], "position_ids": positions}
        packed = {key: _packed(rows, 0) for key, rows in columns.items()}
        packed["labels"] = _packed(probe.labels, IGNORED_LABEL)
        traits.paths.shared_sequences = works(FastPaths(True, True), packed, _packed(expected, 0))
    if traits.paths.shared_sequences and attention_kernel(inner_model(model)) == "sdpa":
        paths, labels = FastPaths(headless=True, shared_prompts=True), probe.labels.clone()
        labels[:2, :_SHARED] = IGNORED_LABEL  # which makes the start of two rows their prompt
        with probe.running(model):
            batch = HostBatch(probe.inputs | {"labels": labels}, Tensor.cpu)
            found = lean(paths).per_token(batch, fewest_saved=1)
        if found is not None and paths.shared_prompts:
            traits.paths.shared_prompts = (
                gap(found, label_losses(logits, labels)) <= rounding + 1e-6
            )
    return traits


def measure_on_batch(model: Any, probe: Probe, batch: Mapping[str, Any]) -> Traits:
    """For a model that needs other inputs than the probe's, or longer ones. It gets no shortcut.

    Its own loss may not run at all, so that is left to `own_loss_on_batch`, for tasks that use it.
    """
    real = _probe_of_batch(model, probe, batch)
    row, place = (real.labels != IGNORED_LABEL).nonzero()[-1].tolist()
    changed = real.inputs["input_ids"].clone()
    one, another = probe.inputs["input_ids"][0, :2]
    changed[row, place] = another if changed[row, place] == one else one

    def logits_before(ids: Tensor) -> Tensor:
        with real.running(model):
            output = model(**real.inputs | {"input_ids": ids}, use_cache=False)
        return output.logits[row, -ids.shape[1] :][:place]  # type: ignore[no-any-return]

    logits = logits_before(real.inputs["input_ids"])
    sees_ahead = gap(logits, logits_before(changed)) > real.rounding(model, logits)
    return Traits(sees_ahead=sees_ahead, own_loss="unmeasured")


def own_loss_on_batch(model: Any, probe: Probe, batch: Mapping[str, Any]) -> OwnLoss:
    return _own_loss(model, _probe_of_batch(model, probe, batch))


def _probe_of_batch(model: Any, probe: Probe, batch: Mapping[str, Any]) -> Probe:
    real = copy.copy(probe)
    real.inputs = flattened(model_inputs(model, batch))
    real.labels = batch["labels"].flatten(0, -2).clone()
    real.labels[:, 0] = IGNORED_LABEL
    return real


def _packed(rows: Tensor, padding: int) -> Tensor:
    """Two sequences: the short row and the first, and then the second with padding."""
    first = torch.cat([rows[2, :_SHORT], rows[0]])
    return torch.stack([first, nn.functional.pad(rows[1], (0, _SHORT), value=padding)])


def _own_loss(model: Any, probe: Probe) -> OwnLoss:
    def run(labels: Tensor) -> Any:
        # Some models add to their loss only in training. Each call draws the same dropout.
        with probe.running(model, training=True):
            return model(**probe.inputs, labels=labels, use_cache=False)

    output = run(probe.labels)
    if getattr(output, "loss", None) is None or output.loss.ndim:
        return "unshifted"
    count = (probe.labels != IGNORED_LABEL).sum()
    cross_entropy = label_losses(output.logits, probe.labels).sum() / count
    if torch.isclose(output.loss.float(), cross_entropy, rtol=1e-5):
        return "cross-entropy"
    # A loss of the next token cannot count the first label, which nothing comes before.
    unlabelled = torch.full_like(probe.labels, IGNORED_LABEL)
    only_first = torch.cat([probe.inputs["input_ids"][:, :1], unlabelled[:, 1:]], 1)
    counts_first = not torch.isclose(run(only_first).loss, run(unlabelled).loss, equal_nan=True)
    has_prefix = output.logits.shape[1] != probe.labels.shape[1]  # as under prompt tuning
    if not counts_first or has_prefix:
        return "more"
    unshifted = nn.functional.cross_entropy(output.logits.flatten(0, 1), probe.labels.flatten())
    rounding = max(1e-5, 2 * torch.finfo(output.logits.dtype).eps)
    is_plain = torch.isclose(output.loss.float(), unshifted.float(), rtol=rounding)
    return "unshifted" if is_plain else "unknown"


def _calls_loss_function(model: Any, probe: Probe) -> bool:
    """Whether the model hands the logits of its tokens to `loss_function`, for us to replace."""
    base, lengths = inner_model(model), []
    if not head_can_be_called_apart(model):
        return False

    def note(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        lengths.append(logits.shape[1])
        return logits.new_zeros(())

    with probe.running(model), replaced_loss_function(base, note):
        model(**probe.batch, use_cache=False)
    return lengths == [_LENGTH]
