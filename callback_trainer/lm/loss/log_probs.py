"""The language-model loss, without the work and the memory that cannot change it.

Logits are computed only where a label needs them, in chunks. Rows of unlike length go through
the model end to end or in separate groups, each cut to its longest. Lengths come from the host's
copy of the batch, so nothing is read back from the device.
"""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.batches import IGNORED_LABEL
from ...randomness import random_state, set_random_state
from .chunked_ce import head_losses
from .hidden_states import Finish, Then, base_of, can_run_headless, run_headless
from .layout import HostBatch
from .packed_attention import RowMask, known_packing, only_attends
from .recompute import fewer_activations
from .unpadding import Pass, Stretch, end_to_end, plan_passes, stretches_of

# What one more pass costs, in tokens. A GPU has idle time to fill first, and under FSDP each
# pass gathers every weight again.
_CPU_PASS_COST, _GPU_PASS_COST, _SHARDED_PASS_COST = 48, 4096, 10**12


class LeanLoss:
    """For one model. It finds out in its first passes what the model allows."""

    def __init__(
        self, model: Any, device: torch.device, sharded: bool, checkpointed: bool = False
    ) -> None:
        self.model, self._device, self._sharded = model, device, sharded
        # FSDP frees weights behind autograd's back, and checkpointing keeps next to nothing anyway.
        self._keeps_as_usual = sharded or checkpointed
        self._cost = _CPU_PASS_COST if device.type == "cpu" else _GPU_PASS_COST
        self._is_headless = can_run_headless(model)
        self._rows_can_share = self._is_headless and only_attends(base_of(model))
        self._proven: set[bool] = set()

    @property
    def takes_one_pass(self) -> bool:
        """For a sharded model: whether no batch is split up, and none needs a second try."""
        is_steady = _steady_length(base_of(self.model).config.get_text_config()) == math.inf
        return bool(self._proven) and self._is_headless and self._rows_can_share and is_steady

    def mean(self, batch: HostBatch) -> Tensor | None:
        """The model's own loss, or `None` if only the model can compute that."""
        found = self._losses(batch, summed=True)
        return None if found is None else found[0] / batch.count

    def per_sequence(self, batch: HostBatch) -> Tensor | None:
        """Each sequence's summed cross-entropy, or `None` as for `mean`."""
        found = self._losses(batch, summed=False)
        if found is None:
            return None
        losses, indices = found
        spread = losses.new_zeros(batch.labels.numel())
        spread = spread.index_copy(0, batch.on_device(indices), losses)
        return spread.view(batch.labels.shape).sum(1)

    def unpacked_mean(self, model: Any, batch: HostBatch) -> Tensor:
        """The `loss` that `model` itself gives for the rows of a packed batch."""
        total: Any = 0
        for step in self._plan(batch, trim=False):
            labels = torch.full((step.tokens.numel(),), IGNORED_LABEL)
            labels[step.places + 1] = batch.labels.flatten()[step.labels]
            positions = batch.positions_of(step)
            mask = (positions == torch.arange(positions.shape[1])).cumprod(1)
            output = model(
                input_ids=batch.tokens(step),
                attention_mask=batch.on_device(mask),
                labels=batch.on_device(labels.view_as(step.tokens)),
                use_cache=False,
            )
            total = total + output.loss * (len(step.places) / batch.count)
        return total  # type: ignore[no-any-return]

    def _losses(self, batch: HostBatch, summed: bool) -> tuple[Tensor, Tensor] | None:
        """The losses or their sum, and the indices of their labels."""
        while self._is_headless and batch.count:
            passes, shares = self._choose_passes(batch)
            before = None if shares in self._proven else random_state(self._device)
            if found := self._try(batch, passes, shares, summed):
                self._proven.add(shares)
                return found
            if shares:
                self._rows_can_share = False
            else:
                self._is_headless = False
            if before is not None:  # a resumed run tries again, and must draw the same dropout
                set_random_state(before, self._device)
        return None

    def _choose_passes(self, batch: HostBatch) -> tuple[list[Pass], bool]:
        """The passes, and whether rows share a sequence in them."""
        trim = not self._length_matters(batch)
        if not (trim and self._rows_can_share):
            return self._plan(batch, trim), False
        config, width = base_of(self.model).config.get_text_config(), batch.labels.shape[1]
        if self._device.type == "cpu" and not self._sharded:
            stretches = stretches_of(batch.labels, batch.positions, trim)
            lengths = {stretch.length for stretch in stretches}
            window = getattr(config, "sliding_window", None) or math.inf
            if len(lengths) > 1 and max(lengths) < window and config._attn_implementation == "sdpa":
                return [end_to_end(stretches, batch.labels)], True
        elif batch.positions is not None:  # a GPU does best with one large call
            whole = [Stretch(sequence, 0, width) for sequence in range(len(batch.labels))]
            return plan_passes(whole, batch.labels, _SHARDED_PASS_COST), True
        return self._plan(batch, trim), False

    def _try(
        self, batch: HostBatch, passes: list[Pass], shares: bool, summed: bool
    ) -> tuple[Tensor, Tensor] | None:
        base = base_of(self.model)
        finishes: list[Finish] = []

        def losses(hidden: Tensor, indices: Tensor) -> Tensor:
            head, width = base.get_output_embeddings(), base.config.get_text_config().vocab_size
            return head_losses(head, finishes[-1], hidden, batch.targets(indices), width, summed)

        def labelled(step: Pass, hidden: Tensor, finish: Finish) -> Tensor:
            finishes.append(finish)
            hidden = hidden.flatten(0, 1).index_select(0, batch.on_device(step.places))
            return losses(hidden, step.labels) if self._sharded else hidden

        parts = []
        for step in passes:
            with contextlib.nullcontext() if self._keeps_as_usual else fewer_activations():
                part = self._run(batch, step, shares, functools.partial(labelled, step))
            if part is None:
                return None
            parts.append(part)
        indices = torch.cat([step.labels for step in passes])
        if not self._sharded:  # once for all passes: each time costs a gradient of the head's size
            return losses(torch.cat(parts), indices), indices
        return torch.stack(parts).sum() if summed else torch.cat(parts), indices

    def _run(self, batch: HostBatch, step: Pass, shares: bool, then: Then) -> Tensor | None:
        inputs = {"input_ids": batch.tokens(step)}
        if shares:
            inputs["position_ids"] = batch.on_device(batch.positions_of(step))
        if step.lengths:
            mask = inputs["attention_mask"] = RowMask.for_rows(step.lengths)
            result = run_headless(self.model, inputs, then)
            layers = base_of(self.model).config.get_text_config().num_hidden_layers
            return result if mask.uses >= layers and not mask.was_read else None
        with known_packing(shares) as asked:
            result = run_headless(self.model, inputs, then)
        return result if asked or not shares else None

    def _plan(self, batch: HostBatch, trim: bool) -> list[Pass]:
        cost = self._cost
        if self._length_matters(batch):
            cost = 0
        elif self._sharded:  # packed rows, all padded to the longest, might not fit in memory
            cost = _SHARDED_PASS_COST if batch.positions is None else _GPU_PASS_COST
        return plan_passes(stretches_of(batch.labels, batch.positions, trim), batch.labels, cost)

    def _length_matters(self, batch: HostBatch) -> bool:
        """Some rotary embeddings change for all positions when a sequence passes a length."""
        return batch.labels.shape[1] > _steady_length(base_of(self.model).config.get_text_config())


def _steady_length(config: Any) -> float:
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [math.inf]
    for settings in [rope] if "rope_type" in rope else filter(None, rope.values()):
        kind = settings.get("rope_type", "") if isinstance(settings, dict) else ""
        if kind == "longrope":
            lengths.append(settings.get("original_max_position_embeddings", 0))
        elif "dynamic" in kind:
            lengths.append(config.max_position_embeddings)
    return min(lengths)


def full_log_probabilities(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Each sequence's sum over its labels, from all of the model's logits."""
    inputs = {key: value.flatten(0, -2) for key, value in batch.items()}
    labels = inputs.pop("labels")[:, 1:]
    # Prompt tuning puts positions of its own in front.
    logits = model(**inputs, use_cache=False).logits[:, -labels.shape[1] - 1 : -1]
    losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return -losses.view_as(labels).sum(1)
