"""float32 copies of 16-bit weights, in which an optimizer's small updates add up."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..config.errors import ConfigError
from ..distributed.dtensor import local
from .gradients import parameters_of

_HALF = (torch.bfloat16, torch.float16)


def is_half(parameter: Tensor) -> bool:
    return parameter.dtype in _HALF


class MasterWeights:
    """The float32 copies of one optimizer's 16-bit parameters.

    While the optimizer steps, its groups hold the copies in place of the parameters, so its state
    is float32 too. The parameters then get the copies' values, rounded. Hooks do this, so that it
    also happens when an override calls the optimizer itself.
    """

    def __init__(self) -> None:
        self.copies: dict[Tensor, Tensor] = {}
        """By parameter. One is made when its parameter first has a gradient."""
        self._hooked: Optimizer | None = None
        self._obstacle: str | None = None
        self._swapped: Optimizer | None = None
        self._in_use: dict[Tensor, Tensor] = {}
        self._depth = 0  # the hooks fire again if `step` calls that of its base class

    def attach(self, optimizer: Optimizer, needs_closure: bool) -> None:
        if optimizer is self._hooked:
            return
        self._obstacle = "needs a closure" if needs_closure else _obstacle_in(optimizer)
        if any(is_half(p) and p.requires_grad for p in parameters_of(optimizer)):
            self._refuse_obstacle(optimizer)
        with contextlib.suppress(AttributeError):  # a wrapper that is no real Optimizer
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)
        self._hooked = optimizer

    def _refuse_obstacle(self, optimizer: Optimizer) -> None:
        if self._obstacle:
            raise ConfigError(
                "Small updates would round away in the model's 16-bit weights, and "
                f"{type(optimizer).__name__} cannot step float32 copies of them, as it "
                f"{self._obstacle}. Train float32 weights (model.float()), with "
                "`mixed_precision: bf16` for speed."
            )

    @torch.no_grad()
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        stepping = [p for p in parameters_of(optimizer) if p.grad is not None and is_half(p)]
        if not stepping:
            return
        self._refuse_obstacle(optimizer)
        self._swap_in(optimizer, stepping)
        for parameter, copy in self._in_use.items():
            weight, wide = local(parameter), local(copy)
            # Where a callback or load_weights() has changed a weight, its new value holds.
            torch.where(wide.to(weight.dtype) == weight, wide, weight, out=wide)
            copy.grad = parameter.grad.float()  # type: ignore[union-attr]
            state = optimizer.state.get(copy, {})
            for key, value in state.items():  # some optimizers make theirs in the constructor
                if isinstance(value, Tensor) and value.dtype == weight.dtype:
                    state[key] = value.float()

    @torch.no_grad()
    def _after_step(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            for parameter, copy in self._in_use.items():
                local(parameter).copy_(local(copy))
            self.swap_out()

    def _swap_in(self, optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self.copies:
                self.copies[parameter] = parameter.detach().float()
            self._in_use[parameter] = self.copies[parameter].requires_grad_()
        self._swapped = optimizer
        _replace(optimizer, self._in_use)

    def swap_out(self) -> None:
        """Give the optimizer the model's parameters back, also after a step that has failed."""
        self._depth = 0
        if self._swapped is not None:
            _replace(self._swapped, {copy: parameter for parameter, copy in self._in_use.items()})
            for copy in self._in_use.values():
                copy.grad = None
            self._swapped, self._in_use = None, {}

    @contextlib.contextmanager
    def loading(self, optimizer: Optimizer, saved: Mapping[Any, Tensor | None]) -> Iterator[None]:
        """Around `load_state_dict`, which gives all state the dtype of its parameter.

        `saved` has each parameter with state, and its copy if the checkpoint has one.
        """
        half = {parameter: copy for parameter, copy in saved.items() if is_half(parameter)}
        self.copies = {p: copy.to(p.device) for p, copy in half.items() if copy is not None}
        self._swap_in(optimizer, [p for p in half if p.requires_grad or p in self.copies])
        try:
            yield
        finally:
            self.swap_out()


def _replace(optimizer: Optimizer, others: Mapping[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [others.get(parameter, parameter) for parameter in group["params"]]
    for old, new in others.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)


def _obstacle_in(optimizer: Any) -> str | None:
    """Why the optimizer would not follow if its groups held other tensors."""
    if not isinstance(optimizer, Optimizer):
        return "is no torch.optim.Optimizer"
    if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
        return "changes the weights outside its step"
    own = {*map(id, parameters_of(optimizer))}
    attributes = [v for k, v in vars(optimizer).items() if k not in ("param_groups", "state")]
    if _holds(attributes, lambda item: id(item) in own or isinstance(item, Optimizer)):
        return "keeps the parameters outside its groups"
    return None


def _holds(item: Any, is_wanted: Callable[[Any], bool]) -> bool:
    if isinstance(item, Mapping):
        item = [*item, *item.values()]
    if isinstance(item, list | tuple | set):
        return any(_holds(each, is_wanted) for each in item)
    return is_wanted(item)
