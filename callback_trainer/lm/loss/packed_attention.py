"""Attention within each of the rows that share a sequence, without a dense mask."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat.language_models import declares_plain_attention, replaced_mask_builders
from ...data.batches import to_device
from ...tensors import map_tensors

_NEEDS_NO_VALUES = ("__get__", "__len__", "size", "dim", "numel", "is_floating_point", "to")


def only_attends(base: Any) -> bool:
    """Whether the model is built so that rows could share a sequence, however long they are.

    Tokens must meet in attention alone, and know their place by `position_ids` alone. A probe
    confirms it, but sees only short rows.
    """
    kinds = set(getattr(base.config.get_text_config(), "layer_types", None) or ())
    return (
        kinds <= {"full_attention", "sliding_attention"}
        and declares_plain_attention(base)
        and "position_ids" in inspect.signature(base.forward).parameters
        and not any(isinstance(module, nn.Conv1d) for module in base.modules())
        and not any(_skips_positions(name, module) for name, module in base.named_modules())
    )


def _skips_positions(name: str, module: nn.Module) -> bool:
    """A table of positions that keeps a row for padding, as RoBERTa's does, starts behind it."""
    return "position" in name and getattr(module, "padding_idx", None) is not None


def flash_arguments(lengths: Sequence[int], device: torch.device) -> dict[str, Any]:
    """The keywords by which a model hands the rows' bounds to flash attention."""
    bounds, longest = _bounds(lengths, device), max(lengths)
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _bounds(lengths: Sequence[int], device: torch.device) -> Tensor:
    ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return to_device(ends, device)


class KnownRows:
    """The rows of one forward pass, which transformers would wait for the device to find out.

    `lengths` are those of rows that share sequences. Without them, each has a sequence to itself.
    """

    def __init__(self, lengths: Sequence[int] = (), longest: int = 0) -> None:
        self._lengths, self._longest = lengths, longest
        self.was_asked = False
        """Whether the model built its masks from the rows. Not all models do."""
        self.needed_dense_mask = False
        """Whether the model did more with a `RowMask` than hand it to torch's attention."""

    def told(self) -> contextlib.AbstractContextManager[None]:
        """Within this, transformers builds its masks from these rows."""
        return replaced_mask_builders(self._row_numbers, self._sdpa_mask)

    def _row_numbers(self, positions: Tensor) -> Tensor | None:
        self.was_asked = True
        return (positions == 0).cumsum(-1) if self._lengths else None

    def _sdpa_mask(self, build: Callable[..., Any], **options: Any) -> Any:
        if self._lengths:
            has_overlay = options.get("use_vmap") or options.get("attention_mask") is not None
            if has_overlay or self._longest > (options.get("local_size") or math.inf):
                return build(**options)
        elif (mask := build(**options)) is not None or not _would_keep_all_scores(options):
            return mask

        def dense() -> Tensor:
            self.needed_dense_mask = True
            return build(**options | {"allow_is_causal_skip": False})  # type: ignore[no-any-return]

        shape = options["batch_size"], 1, options["q_length"], options["kv_length"]
        return RowMask.of(shape, torch.device(options["device"]), self._lengths, dense)


def _would_keep_all_scores(options: dict[str, Any]) -> bool:
    """Whether causal attention without a mask would get torch's slowest kernel.

    transformers then leaves grouped keys and values unrepeated. On a GPU in float32, the only
    kernel that takes those keeps every score for the backward pass. With a mask, it repeats them.
    """
    return (
        bool(options.get("allow_is_causal_skip"))
        and torch.device(options["device"]).type == "cuda"
        and options.get("dtype") == torch.float32
        and not torch.is_autocast_enabled("cuda")
    )


class RowMask(Tensor):
    """A causal attention mask that has torch attend within each row, and so needs no values.

    No work goes to pairs of tokens that are masked. Any other use of it gets the dense mask.
    """

    lengths: Sequence[int]
    dense: Callable[[], Tensor]

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        device: torch.device,
        lengths: Sequence[int],
        dense: Callable[[], Tensor],
    ) -> "RowMask":
        mask = torch.ones((), dtype=torch.bool, device=device).expand(shape).as_subclass(cls)
        mask.lengths, mask.dense = lengths, functools.cache(dense)
        return mask

    @functools.cached_property
    def bounds(self) -> Tensor:
        return _bounds(self.lengths, self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        mask = kwargs.get("attn_mask")
        if func is F.scaled_dot_product_attention and isinstance(mask, cls) and len(args) == 3:
            return mask._attend(args, kwargs | {"attn_mask": None, "is_causal": True})
        if getattr(func, "__name__", "") in _NEEDS_NO_VALUES and isinstance(args[0], cls):
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            if result is args[0] or not isinstance(result, Tensor):
                return result
        args, kwargs = map_tensors(lambda t: t.dense() if isinstance(t, cls) else t, (args, kwargs))
        return func(*args, **kwargs)

    def _attend(self, parts: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
        """`parts` are the query, the key and the value, each (sequences, heads, length, width)."""
        if not self.lengths:
            return F.scaled_dot_product_attention(parts[0], parts[1], parts[2], **options)
        kind, sequences = parts[0].device.type, len(parts[0])
        if torch.is_autocast_enabled(kind):
            parts = [part.to(torch.get_autocast_dtype(kind)) for part in parts]
        tokens = [part.transpose(1, 2).flatten(0, 1) for part in parts]
        if _has_varlen_kernel(parts, options):
            joined = self._attend_in_one_call(tokens, options.get("scale"))
        else:
            rows = zip(
                *(t.transpose(0, 1)[None].split(self.lengths, 2) for t in tokens), strict=True
            )
            each = [F.scaled_dot_product_attention(*row, **options) for row in rows]
            # Joined in the layout that the model turns it into next, which saves it a copy.
            joined = torch.cat([row.transpose(1, 2).squeeze(0) for row in each])
        return joined.unflatten(0, (sequences, -1)).transpose(1, 2)  # type: ignore[no-any-return]

    def _attend_in_one_call(self, tokens: Sequence[Tensor], scale: float | None) -> Any:
        from torch.nn.attention.varlen import varlen_attn

        query, key, value = tokens
        sizes = self.bounds, self.bounds, max(self.lengths), max(self.lengths)
        return varlen_attn(query, key, value, *sizes, scale=scale, window_size=(-1, 0))


def _has_varlen_kernel(parts: Sequence[Tensor], options: dict[str, Any]) -> bool:
    """torch's variable-length attention is its flash kernel, without dropout or padded heads."""
    query, key, value = parts
    cuda = torch.backends.cuda
    return (
        query.is_cuda
        and cuda.is_flash_attention_available()
        and not options.get("dropout_p")
        and query.shape == key.shape == value.shape
        and query.shape[-1] % 8 == 0
        and cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0, True, False))
    )
