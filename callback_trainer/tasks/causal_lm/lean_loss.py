"""The language-model loss, without the work and the memory that cannot change it.

Logits are computed only where a label needs them, in chunks. Rows of unlike length go through
the model in separate groups, each cut to its longest. Lengths come from the host's copy of the
batch, so nothing is read back from the device.
"""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.batches import IGNORED_LABEL
from ...randomness import random_state, set_random_state
from .head import head_losses
from .headless import Finish, base_of, can_run_headless, known_packing, run_headless
from .layout import HostBatch
from .passes import Pass, Stretch, plan_passes, stretches_of

# What one more pass costs, in tokens. A GPU has idle time to fill first, and under FSDP each
# pass gathers every weight again.
_CPU_PASS_COST, _GPU_PASS_COST, _SHARDED_PASS_COST = 48, 4096, 10**12


class LeanLoss:
    """For one model. It finds out in its first passes what the model allows."""

    def __init__(self, model: Any, device: torch.device, sharded: bool) -> None:
        self.model, self._device, self._sharded = model, device, sharded
        self._cost = _CPU_PASS_COST if device.type == "cpu" else _GPU_PASS_COST
        self._is_headless = can_run_headless(model)
        # A CPU does better with the rows taken out again, having no mask to work through.
        self._keeps_packing = (sharded or device.type != "cpu") and _only_attends(base_of(model))
        self._is_proven = False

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
            positions = batch.positions.flatten()[step.tokens]  # type: ignore[union-attr]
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
        before = None if self._is_proven else random_state(self._device)
        while self._is_headless and batch.count:
            as_packed = batch.positions is not None and self._keeps_packing
            as_packed = as_packed and not self._length_matters(batch)
            if found := self._try(batch, summed, as_packed):
                self._is_proven = True
                return found
            if as_packed:
                self._keeps_packing = False
            else:
                self._is_headless = False
            if before is not None:  # a resumed run tries again, and must draw the same dropout
                set_random_state(before, self._device)
        return None

    def _try(self, batch: HostBatch, summed: bool, as_packed: bool) -> tuple[Tensor, Tensor] | None:
        base = base_of(self.model)
        if as_packed:
            width = batch.labels.shape[1]
            whole = [Stretch(sequence, 0, width) for sequence in range(len(batch.labels))]
            passes = plan_passes(whole, batch.labels, _SHARDED_PASS_COST)
        else:
            passes = self._plan(batch, trim=not self._length_matters(batch))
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
            inputs = {"input_ids": batch.tokens(step)}
            if as_packed:
                inputs["position_ids"] = batch.on_device(batch.positions.flatten()[step.tokens])  # type: ignore[union-attr]
            with known_packing(as_packed) as asked:
                part = run_headless(self.model, inputs, functools.partial(labelled, step))
            if part is None or (as_packed and not asked):
                return None
            parts.append(part)
        indices = torch.cat([step.labels for step in passes])
        if not self._sharded:  # once for all passes: each time costs a gradient of the head's size
            return losses(torch.cat(parts), indices), indices
        return torch.stack(parts).sum() if summed else torch.cat(parts), indices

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


def _only_attends(base: Any) -> bool:
    """Whether tokens meet in attention alone, where a mask can keep packed rows apart."""
    kinds = set(getattr(base.config.get_text_config(), "layer_types", None) or ())
    return (
        kinds <= {"full_attention", "sliding_attention"}
        and getattr(base, "_supports_attention_backend", False)
        and not getattr(base, "_is_stateful", False)
        and "position_ids" in inspect.signature(base.forward).parameters
        and not any(isinstance(module, nn.Conv1d) for module in base.modules())
    )


def full_log_probabilities(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Each sequence's sum over its labels, from all of the model's logits."""
    inputs = {key: value.flatten(0, -2) for key, value in batch.items()}
    labels = inputs.pop("labels")[:, 1:]
    # Prompt tuning puts positions of its own in front.
    logits = model(**inputs, use_cache=False).logits[:, -labels.shape[1] - 1 : -1]
    losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return -losses.view_as(labels).sum(1)
