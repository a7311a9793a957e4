"""Which tokens of a batch go through the model together. All is decided on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.batches import IGNORED_LABEL

# What one more pass costs, in tokens. A GPU has idle time to fill first, and under FSDP each
# pass gathers every weight again.
CPU_PASS_COST, GPU_PASS_COST, SHARDED_PASS_COST = 48, 4096, 10**12


class Stretch(NamedTuple):
    """Tokens that attend to each other: a sequence of the batch, or one row packed into it."""

    sequence: int
    start: int
    length: int


class Pass(NamedTuple):
    """One call of the model. `tokens` and `labels` are indices into the flattened batch."""

    tokens: Tensor
    """Shaped as the model's input."""
    places: Tensor
    """Where in the flattened input a label is predicted."""
    labels: Tensor
    lengths: Sequence[int] = ()
    """If rows share a sequence: their lengths, which add up to the size of `tokens`."""
    prompts: Sequence[int | None] = ()
    """If rows share prompts: for each of `lengths`, the number of the one that it continues."""


def stretches_of(labels: Tensor, positions: Tensor | None, trim: bool) -> list[Stretch]:
    """Those that have a label. With `trim`, each ends with the token that predicts its last."""
    stretches = []
    for sequence, row in enumerate(labels):
        starts = [0] if positions is None else (positions[sequence] == 0).nonzero()[:, 0].tolist()
        counted = (row != IGNORED_LABEL).nonzero()[:, 0]
        ends = [*starts[1:], len(row)]
        before_end = torch.searchsorted(counted, torch.tensor(ends)).tolist()
        for start, end, count in zip(starts, ends, before_end, strict=True):
            if count and (last := int(counted[count - 1])) > start:
                stretches.append(Stretch(sequence, start, (last if trim else end) - start))
    return stretches


def group_by_length(lengths: Sequence[int], pass_cost: float) -> list[list[int]]:
    """The groups of rows with the fewest padded tokens, if each pass costs `pass_cost` more."""
    order = sorted((row for row, length in enumerate(lengths) if length), key=lengths.__getitem__)
    # A group is only worth starting where the length changes.
    starts = [n for n, row in enumerate(order) if not n or lengths[row] > lengths[order[n - 1]]]
    best: dict[int, tuple[float, int]] = {0: (0, 0)}  # for the first n rows: cost, last start
    for count, end in enumerate([*starts[1:], len(order)] if order else [], 1):
        longest = lengths[order[end - 1]]
        best[end] = min((best[s][0] + (end - s) * longest + pass_cost, s) for s in starts[:count])
    groups, end = [], len(order)
    while end:
        groups.append(order[best[end][1] : end])
        end = best[end][1]
    return groups


def plan_passes(stretches: Sequence[Stretch], labels: Tensor, pass_cost: float) -> list[Pass]:
    """Stretches of like length go together, padded with whatever follows them."""
    groups = group_by_length([stretch.length for stretch in stretches], pass_cost)
    return [_one_pass([stretches[index] for index in group], labels) for group in groups]


def end_to_end(stretches: Sequence[Stretch], labels: Tensor) -> Pass:
    """All stretches in one sequence, with no padding."""
    padded, lengths = _one_pass(stretches, labels), [stretch.length for stretch in stretches]
    is_real = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).flatten()
    places = is_real.cumsum(0)[padded.places] - 1
    return Pass(padded.tokens.flatten()[is_real][None], places, padded.labels, lengths)


def as_packed(positions: Tensor, labels: Tensor) -> Pass:
    """A packed batch in its own shape. The padding at the end of a sequence counts as one row."""
    is_first = positions == 0
    # Padding has the position 0 throughout, so a 0 between two others starts nothing.
    is_first[:, 1:] &= (positions[:, :-1] > 0) | (positions.roll(-1, 1)[:, 1:] > 0)
    starts = is_first.flatten().nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([positions.numel()])).tolist()
    whole = [Stretch(sequence, 0, labels.shape[1]) for sequence in range(len(labels))]
    return _one_pass(whole, labels)._replace(lengths=lengths)


def _one_pass(stretches: Sequence[Stretch], labels: Tensor) -> Pass:
    sequences, starts, lengths = torch.tensor(stretches)[:, :, None].unbind(1)
    steps, width = torch.arange(int(lengths.max())), labels.shape[1]
    columns = starts + steps
    tokens = sequences * width + columns.clamp(max=width - 1)
    following = sequences * width + (columns + 1).clamp(max=width - 1)
    counts = (steps < lengths) & (columns + 1 < width)
    counts &= labels.flatten()[following] != IGNORED_LABEL
    return Pass(tokens, counts.flatten().nonzero()[:, 0], following[counts])
