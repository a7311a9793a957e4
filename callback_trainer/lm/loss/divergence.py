"""The KL divergence between two models' predictions, from the logits of a few tokens at a time."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...data.batches import to_device
from .chunked_ce import Head, rows_per_chunk
from .log_probs import Scorer

_COPIES = 4  # of a chunk's logits that a divergence needs at once, compared with a cross-entropy


def kl_divergences(
    student: Scorer,
    teacher: Scorer,
    batch: Mapping[str, Any],
    reverse: bool,
    temperature: float,
    sharded: bool,
) -> Tensor:
    """In the shape of `labels`: the divergence where each is predicted, and 0 where none counts."""
    labels = batch["labels"]
    their_head, their_states, their_indices = _states_at_labels(teacher, batch, sharded)
    # The two models may go through the batch in different orders.
    their_row = torch.empty(labels.numel(), dtype=torch.int64)
    their_row[their_indices] = torch.arange(len(their_indices))

    def divergences(head: Head, states: Tensor, indices: Tensor) -> Tensor:
        # Heads are often padded beyond the tokenizer, each to a width of its own.
        width = min(head.width, their_head.width)

        def of_chunk(states: Tensor, rows: Tensor) -> Tensor:
            ours = _log_softmax(head.logits(states)[:, :width], temperature)
            theirs = _log_softmax(their_head.logits(their_states[rows])[:, :width], temperature)
            return _kl(ours, theirs) if reverse else _kl(theirs, ours)

        size = rows_per_chunk(states, _COPIES * width)
        rows = to_device(their_row[indices], states.device)
        chunks = zip(states.split(size), rows.split(size), strict=True)
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    values, indices = student.at_labels(batch, divergences)
    zeros = values.new_zeros(labels.numel())
    return zeros.index_copy(0, to_device(indices, values.device), values).view(labels.shape)


def _states_at_labels(
    model: Scorer, batch: Mapping[str, Any], sharded: bool
) -> tuple[Head, Tensor, Tensor]:
    """A frozen model's head, what goes into it for each label, and the labels' indices."""
    heads: list[Head] = []

    def keep(head: Head, states: Tensor, indices: Tensor) -> Tensor:
        # FSDP has the head's weight whole only during the pass.
        heads[:] = [head._replace(layer=copy.deepcopy(head.layer)) if sharded else head]
        return states

    with torch.no_grad():
        states, indices = model.at_labels(batch, keep)
    return heads[0], states, indices


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(-1)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """A token that p rules out adds nothing, although its logarithm is infinite."""
    return (log_p.exp() * (log_p - log_q).masked_fill(log_p.isneginf(), 0)).sum(-1)
