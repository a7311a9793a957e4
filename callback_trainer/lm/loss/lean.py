"""The language-model loss, without the work and the memory that cannot change it.

Logits are computed only where a label needs them, in chunks. Rows of unlike length go through
the model end to end or in separate groups, each cut to its longest. Lengths come from the host's
copy of the batch, so nothing is read back from the device.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat.language_models import attention_kernel
from ..._compat.saved_tensors import fewer_activations
from ...randomness import random_state, set_random_state
from .chunked_ce import Head, head_losses
from .hidden_states import Finish, Then, inner_model, run_headless
from .layout import HostBatch
from .packed_attention import KnownRows, flash_arguments
from .shared_prompts import SharedPromptMask, with_shared_prompts
from .unpadding import (
    CPU_PASS_COST,
    GPU_PASS_COST,
    SHARDED_PASS_COST,
    Pass,
    as_packed,
    end_to_end,
    plan_passes,
    stretches_of,
)

AtLabels = Callable[[Head, Tensor, Tensor], Tensor]
"""Makes values of the head, its input where some labels are predicted, and their flat indices."""


@dataclasses.dataclass
class FastPaths:
    """The shortcuts that give a model's own result. One that fails later is switched off."""

    headless: bool = False
    """Stop the model before its head, and compute the logits in chunks."""
    shared_sequences: bool = False
    """Put several rows in one sequence."""
    shared_prompts: bool = False
    """Send a prompt through the model once for all the rows that begin with it."""


class LeanLoss:
    """The cross-entropy of one model's labels, by the shortcuts that `paths` allows."""

    def __init__(
        self, model: Any, paths: FastPaths, device: torch.device, sharded: bool, checkpointed: bool
    ) -> None:
        self._model, self._paths, self._device, self._sharded = model, paths, device, sharded
        self._config = inner_model(model).config.get_text_config()
        # FSDP frees weights behind autograd's back, and checkpointing keeps next to nothing anyway.
        self._keeps_as_usual = sharded or checkpointed

    @property
    def takes_one_pass(self) -> bool:
        """For a sharded model: whether no batch is split up."""
        is_steady = steady_length(self._config) == math.inf
        return self._paths.headless and self._paths.shared_sequences and is_steady

    def mean(self, batch: HostBatch) -> Tensor | None:
        """The model's own loss, or `None` if only the model can compute that."""
        found = self.at_labels(batch, _cross_entropy(batch, summed=True, temperature=1.0))
        return None if found is None else found[0].sum() / batch.count

    def per_token(
        self, batch: HostBatch, temperature: float = 1.0, fewest_saved: int | None = None
    ) -> Tensor | None:
        """Each label's cross-entropy, with 0 where none counts; or `None` as for `mean`.

        Prompts are shared if that saves `fewest_saved` tokens, by default the cost of a pass.
        """
        losses = _cross_entropy(batch, summed=False, temperature=temperature)
        found = self._with_shared_prompts(batch, losses, fewest_saved)
        found = found or self.at_labels(batch, losses)
        return None if found is None else batch.spread(*found)

    def separate_rows(self, batch: HostBatch, trim: bool, pad: bool = True) -> list[Pass]:
        """Passes in which each row has a sequence to itself. Without `pad`, one length in each."""
        cost = CPU_PASS_COST if self._device.type == "cpu" else GPU_PASS_COST
        if self._length_matters(batch) or not pad:
            cost = 0
        elif self._sharded:  # packed rows, all padded to the longest, might not fit in memory
            cost = SHARDED_PASS_COST if batch.positions is None else GPU_PASS_COST
        return plan_passes(stretches_of(batch.labels, batch.positions, trim), batch.labels, cost)

    def at_labels(self, batch: HostBatch, compute: AtLabels) -> tuple[Tensor, Tensor] | None:
        """What `compute` gives, joined, and the indices of the labels; or `None` as for `mean`."""
        while self._paths.headless and batch.count:
            passes, before = self._choose_passes(batch), random_state(self._device)
            if found := self._try(batch, passes, compute):
                return found
            if passes[0].lengths:
                self._paths.shared_sequences = False
            else:
                self._paths.headless = False
            # A resumed run fails at another step, and must still draw the same dropout.
            set_random_state(before, self._device)
        return None

    def _with_shared_prompts(
        self, batch: HostBatch, compute: AtLabels, fewest_saved: int | None
    ) -> tuple[Tensor, Tensor] | None:
        # All layers get one mask, which knows nothing of a sliding window.
        window = getattr(self._config, "sliding_window", None) or math.inf
        fits = batch.labels.shape[1] <= window and not self._length_matters(batch)
        if not (self._paths.shared_prompts and fits and batch.positions is None and batch.count):
            return None
        cost = CPU_PASS_COST if self._device.type == "cpu" else GPU_PASS_COST
        step = with_shared_prompts(batch.ids_on_host(), batch.labels, fewest_saved or cost)
        if step is None:
            return None
        before = random_state(self._device)
        found = self._try(batch, [step], compute)
        if found is None:
            self._paths.shared_prompts = False
            set_random_state(before, self._device)
        return found

    def _choose_passes(self, batch: HostBatch) -> list[Pass]:
        trim = not self._length_matters(batch)
        if not (trim and self._paths.shared_sequences):
            return self.separate_rows(batch, trim)
        kernel = attention_kernel(inner_model(self._model))
        if "flash" in kernel:  # its kernel for rows of unlike length takes one sequence
            if batch.positions is not None:
                return [end_to_end(stretches_of(batch.labels, batch.positions, trim), batch.labels)]
        elif self._device.type == "cpu" and not self._sharded:
            stretches = stretches_of(batch.labels, batch.positions, trim)
            lengths = {stretch.length for stretch in stretches}
            window = getattr(self._config, "sliding_window", None) or math.inf
            if len(lengths) > 1 and max(lengths) < window and kernel == "sdpa":
                return [end_to_end(stretches, batch.labels)]
        elif batch.positions is not None:  # a GPU does best with one large call
            return [as_packed(batch.positions, batch.labels)]
        return self.separate_rows(batch, trim)

    def _try(
        self, batch: HostBatch, passes: list[Pass], compute: AtLabels
    ) -> tuple[Tensor, Tensor] | None:
        finishes: list[Finish] = []

        def values(hidden: Tensor, indices: Tensor) -> Tensor:
            layer = inner_model(self._model).get_output_embeddings()
            return compute(Head(layer, finishes[-1], self._config.vocab_size), hidden, indices)

        def labelled(step: Pass, hidden: Tensor, finish: Finish) -> Tensor:
            finishes.append(finish)
            hidden = hidden.flatten(0, 1).index_select(0, batch.on_device(step.places))
            # A copy, since FSDP warns of a model that returns a view.
            return values(hidden, step.labels).clone() if self._sharded else hidden

        parts = []
        for step in passes:
            with contextlib.nullcontext() if self._keeps_as_usual else fewer_activations():
                part = self._run(batch, step, functools.partial(labelled, step))
            if part is None:
                return None
            parts.append(part)
        indices = torch.cat([step.labels for step in passes])
        if not self._sharded:  # once for all passes: each time costs a gradient of the head's size
            return values(torch.cat(parts), indices), indices
        return torch.cat(parts), indices

    def _run(self, batch: HostBatch, step: Pass, then: Then) -> Tensor | None:
        inputs: dict[str, Any] = {"input_ids": batch.tokens(step)}
        if not step.lengths:
            with KnownRows().told():
                return run_headless(self._model, inputs, then)
        positions = batch.positions_of(step)
        inputs["position_ids"] = batch.on_device(positions)
        if step.prompts:
            mask = SharedPromptMask.for_pass(step, self._device)
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            with mask.given_to(self._model):
                result = run_headless(self._model, inputs, then)
            if not mask.was_attended:  # it has served as a dense mask, which saves nothing
                self._paths.shared_prompts = False
            return result
        if "flash" in attention_kernel(inner_model(self._model)):
            inputs |= flash_arguments(step.lengths, self._device)
        rows = KnownRows(step.lengths, longest=int(positions.max()) + 1)
        with rows.told():
            result = run_headless(self._model, inputs, then)
        if rows.needed_dense_mask:  # the result is right, but separate rows are cheaper
            self._paths.shared_sequences = False
        return result if rows.was_asked else None

    def _length_matters(self, batch: HostBatch) -> bool:
        """Some rotary embeddings change for all positions when a sequence passes a length."""
        return batch.labels.shape[1] > steady_length(self._config)


def _cross_entropy(batch: HostBatch, summed: bool, temperature: float) -> AtLabels:
    def losses(head: Head, hidden: Tensor, indices: Tensor) -> Tensor:
        return head_losses(head, hidden, batch.targets(indices), summed, temperature).reshape(-1)

    return losses


def steady_length(config: Any) -> float:
    """The length up to which the rotary embedding of a position is always the same."""
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [math.inf]
    for settings in [rope] if "rope_type" in rope else filter(None, rope.values()):
        kind = settings.get("rope_type", "") if isinstance(settings, dict) else ""
        if kind == "longrope":
            lengths.append(settings.get("original_max_position_embeddings", 0))
        elif "dynamic" in kind:
            lengths.append(config.max_position_embeddings)
    return min(lengths)
