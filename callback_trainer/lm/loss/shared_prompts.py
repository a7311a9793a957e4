"""Rows that begin with the same prompt, which then goes through the model once.

All tokens stand end to end in one sequence: each prompt, and behind it the rest of its rows.
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.batches import IGNORED_LABEL
from .packed_attention import RowMask
from .unpadding import Pass, stretches_of


def with_shared_prompts(input_ids: Tensor, labels: Tensor, fewest_saved: int) -> Pass | None:
    """The pass for a padded batch on the host, or `None` if it would save too few tokens."""
    width, is_label = labels.shape[1], labels != IGNORED_LABEL
    # The token that predicts a row's first label stays with the row, so a prompt has no labels.
    starts = is_label[:, 1:].int().argmax(1).tolist()
    groups = collections.defaultdict(list)
    for row, _, end in stretches_of(labels, None, trim=True):
        groups[tuple(input_ids[row, : starts[row]].tolist())].append((row, end))
    if sum(len(prompt) * (len(rows) - 1) for prompt, rows in groups.items()) < fewest_saved:
        return None
    pieces: list[Tensor] = []
    prompts: list[int | None] = []
    for prompt, rows in groups.items():
        shared, number = 0, None
        if prompt and len(rows) > 1:
            shared, number = len(prompt), len(pieces)
            pieces.append(rows[0][0] * width + torch.arange(shared))
            prompts.append(None)
        pieces += [row * width + torch.arange(shared, end) for row, end in rows]
        prompts += [number] * len(rows)
    tokens = torch.cat(pieces)
    places = is_label.flatten()[tokens + 1].nonzero()[:, 0]
    return Pass(tokens[None], places, tokens[places] + 1, list(map(len, pieces)), prompts)


class SharedPromptMask(RowMask):
    """An attention mask under which each piece of a sequence sees its own past, and its prompt."""

    prompts: Sequence[int | None]
    was_attended = False
    """Whether the model has handed it to torch's attention, which is what makes it cheap."""

    @classmethod
    def for_pass(cls, step: Pass, device: torch.device) -> "SharedPromptMask":
        def dense() -> Tensor:
            pieces = torch.arange(len(step.lengths)).repeat_interleave(torch.tensor(step.lengths))
            prompts = torch.tensor([-1 if n is None else n for n in step.prompts])[pieces]
            sees = (pieces[:, None] == pieces) | (prompts[:, None] == pieces)
            return sees.tril()[None, None].to(device)

        size = sum(step.lengths)
        mask: Any = cls.of((1, 1, size, size), device, step.lengths, dense)
        mask.prompts = step.prompts
        return mask  # type: ignore[no-any-return]

    def given_to(self, model: Any) -> Any:
        """A context within which this replaces the mask that `model` is called with.

        A shard without a batch is sent the call's arguments for its dummy pass, and would need the
        dense form of this mask. The hook runs only after that.
        """

        def replace(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"attention_mask": self}

        return model.register_forward_pre_hook(replace, with_kwargs=True)

    def _attend(self, parts: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
        self.was_attended = True
        queries, keys, values = (part.split(list(self.lengths), 2) for part in parts)
        outputs = []
        for query, key, value, prompt in zip(queries, keys, values, self.prompts, strict=True):
            masking: dict[str, Any] = {}
            if prompt is not None:
                key = torch.cat([keys[prompt], key], 2)
                value = torch.cat([values[prompt], value], 2)
                sees = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool)
                masking = {"attn_mask": sees.tril(self.lengths[prompt]), "is_causal": False}
            output = F.scaled_dot_product_attention(query, key, value, **options | masking)
            outputs.append(output.transpose(1, 2))
        # Joined in the layout that the model turns it into next, which saves it a copy.
        return torch.cat(outputs, 1).transpose(1, 2)
