"""What the lean loss must know of transformers' models, and of the tensors in them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from . import find


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object or a module another attribute for a while."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


def has_custom_loss_function(model: Any) -> bool:
    return "_loss_function" in vars(model)


def replaced_loss_function(model: Any, function: Any) -> contextlib.AbstractContextManager[None]:
    """If transformers renames the attribute, `function` is not called, which its caller notices."""
    return replaced(model, "_loss_function", function)


def attention_kernel(model: Any) -> str:
    """Such as `sdpa`, `eager` or `flash_attention_2`."""
    return str(getattr(model.config.get_text_config(), "_attn_implementation", "unknown"))


def declares_plain_attention(model: Any) -> bool:
    """Whether the model says that it uses transformers' shared attention, and keeps no state."""
    is_stateful = getattr(model, "_is_stateful", False)
    return getattr(model, "_supports_attention_backend", False) and not is_stateful


@contextlib.contextmanager
def replaced_mask_builders(
    row_numbers: Callable[[Tensor], Tensor | None], sdpa_mask: Callable[..., Any]
) -> Iterator[None]:
    """Change how transformers tells packed rows apart, and how it makes masks for `sdpa`.

    `sdpa_mask` gets the function that it replaces, and then that one's keywords. If transformers
    has renamed these, neither is called.
    """
    masks = find("transformers.masking_utils:ALL_MASK_ATTENTION_FUNCTIONS")
    overrides = getattr(masks, "_local_mapping", None)
    if overrides is None:
        yield
        return
    original, module = masks["sdpa"], find("transformers.masking_utils:")
    with (
        replaced(module, "find_packed_sequence_indices", row_numbers),
        replaced(masks, "_local_mapping", dict(overrides)),
    ):
        masks["sdpa"] = lambda **options: sdpa_mask(original, **options)
        yield


def changes_in_place(tensor: Tensor) -> object:
    """How often the tensor was changed in place. If torch cannot say, each answer differs."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", object())


def may_be_view(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "_is_view", lambda: True)())
