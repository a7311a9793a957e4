"""A transformers model's own forward pass, up to the input of its head.

The head gives a placeholder for the logits, which notes what the model does to it. The model's
`loss_function` then gets the hidden states and those steps. If the model does anything else on
the way to its loss, the caller is told, and must use the model's own.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat.language_models import (
    changes_in_place,
    has_custom_loss_function,
    may_be_view,
    replaced,
    replaced_loss_function,
)

Finish = Callable[[Tensor], Tensor] | None
Then = Callable[[Tensor, Finish], Tensor]
_Step = tuple[Any, tuple[Any, ...]]
_PER_ELEMENT = ("mul", "div", "__truediv__", "__rmul__", "tanh", "float", "contiguous", "to")


def inner_model(model: Any) -> Any:
    """The transformers model inside peft's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def head_can_be_called_apart(model: Any) -> bool:
    """Whether the lean loss could call the head itself. A trial pass must then confirm it."""
    base = inner_model(model)
    head = base.get_output_embeddings()
    is_fsdp_unit = hasattr(head, "unshard")  # its weight is whole only within its own call
    return head is not None and not is_fsdp_unit and not has_custom_loss_function(base)


def run_headless(model: Any, inputs: dict[str, Any], then: Then) -> Tensor | None:
    """What `then` makes of the head's input, or `None` if the loss is more than cross-entropy.

    `then` runs within the forward pass, where FSDP has the head's weight whole.
    """
    base, tokens = inner_model(model), inputs["input_ids"]
    head = base.get_output_embeddings()
    states: list[Tensor] = []
    results: list[tuple[Tensor, object]] = []

    def keep_input(hidden: Tensor) -> Tensor:
        states.append(hidden)
        width = base.config.get_text_config().vocab_size
        return hidden.new_zeros(len(hidden), 1, width).as_subclass(_DeferredLogits)

    def loss_function(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        patches.close()  # the head is needed now
        steps = logits.steps if isinstance(logits, _DeferredLogits) else None
        if steps is None or len(states) != 1 or states[0].shape[:2] != tokens.shape:
            return logits.new_zeros(()).as_subclass(Tensor)
        result = then(states.pop(), _replay(steps))
        results.append((result, changes_in_place(result)))
        return result

    with contextlib.ExitStack() as patches, replaced_loss_function(base, loss_function):
        patches.enter_context(replaced(head, "forward", keep_input))
        loss: Tensor = model(**inputs, labels=tokens, use_cache=False).loss
    is_ours = (
        len(results) == 1 and loss is results[0][0] and changes_in_place(loss) == results[0][1]
    )
    return loss if is_ours else None


class _DeferredLogits(Tensor):
    """A placeholder for logits that are not computed yet.

    `steps` made it from the head's output. They are `None` if they cannot be repeated.
    """

    steps: tuple[_Step, ...] | None = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        is_simple = name in _PER_ELEMENT and not kwargs and isinstance(first, cls)
        is_simple = is_simple and all(isinstance(a, int | float | torch.dtype) for a in args[1:])
        if is_simple and result is not first:
            result.steps = None if first.steps is None else (*first.steps, (func, args[1:]))  # type: ignore[union-attr]
        elif not is_simple and isinstance(result, cls):
            result.steps = None
            if may_be_view(result) and isinstance(first, cls):  # it may be written through
                first.steps = None
        elif name == "__setitem__" and isinstance(first, cls):
            first.steps = None
        return result


def _replay(steps: tuple[_Step, ...]) -> Finish:
    def finish(logits: Tensor) -> Tensor:
        for function, arguments in steps:
            logits = function(logits, *arguments)
        return logits

    return finish if any(function is not Tensor.float for function, _ in steps) else None
