"""Rows that share a sequence and must not see each other: two ways to tell a model so.

Each way shows afterwards whether the model took notice, since not all do.
"""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config.imports import import_extra
from .hidden_states import replaced


def only_attends(base: Any) -> bool:
    """Whether tokens meet in attention alone, and know their place by `position_ids` alone."""
    kinds = set(getattr(base.config.get_text_config(), "layer_types", None) or ())
    return (
        kinds <= {"full_attention", "sliding_attention"}
        and getattr(base, "_supports_attention_backend", False)
        and not getattr(base, "_is_stateful", False)
        and "position_ids" in inspect.signature(base.forward).parameters
        and not any(isinstance(module, nn.Conv1d) for module in base.modules())
        and not any(_skips_positions(name, module) for name, module in base.named_modules())
    )


def _skips_positions(name: str, module: nn.Module) -> bool:
    """A table of positions that keeps a row for padding, as RoBERTa's does, starts behind it."""
    return "position" in name and getattr(module, "padding_idx", None) is not None


@contextlib.contextmanager
def known_packing(is_packed: bool) -> Iterator[list[Tensor]]:
    """Tells transformers whether rows share sequences, for which it would wait for the device.

    Yields the positions that it asked about, to build its masks.
    """
    asked: list[Tensor] = []

    def row_numbers(positions: Tensor) -> Tensor | None:
        asked.append(positions)
        return (positions == 0).cumsum(-1) if is_packed else None

    masks = import_extra("transformers.masking_utils", "hf")
    with replaced(masks, "find_packed_sequence_indices", row_numbers):
        yield asked


class RowMask(Tensor):
    """An attention mask for rows laid end to end, which has torch attend within each in turn.

    No work goes to padding or to pairs of tokens that are masked. It has no values of its own.
    """

    lengths: Sequence[int] = ()
    uses = 0
    was_read = False

    @classmethod
    def for_rows(cls, lengths: Sequence[int]) -> "RowMask":
        size = sum(lengths)
        mask = torch.ones((), dtype=torch.bool).expand(1, 1, size, size).as_subclass(cls)
        mask.lengths = lengths
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        mask = kwargs.get("attn_mask")
        if func is F.scaled_dot_product_attention and isinstance(mask, cls) and len(args) == 3:
            mask.uses += 1
            rows = zip(*(part.split(mask.lengths, dim=2) for part in args), strict=True)
            options = kwargs | {"attn_mask": None, "is_causal": True}
            # Joined in the layout that the model turns it into next, which saves it a copy.
            joined = torch.cat([func(*row, **options).transpose(1, 2) for row in rows], dim=1)
            return joined.transpose(1, 2)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result is not args[0]:
            for value in (*args, *kwargs.values()):
                if isinstance(value, cls):
                    value.was_read = True
        return result
