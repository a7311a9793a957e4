"""Several optimizers, and their schedulers, made to look like one."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..errors import TrainingError


class CombinedOptimizer(Optimizer):
    """Several optimizers as callbacks see them: all of their groups, and `step` for the active."""

    def __init__(self, by_name: dict[str, Optimizer], step: Callable[[Any], None]) -> None:
        self.by_name, self._step = by_name, step
        self.defaults = {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.by_name.values() for group in optimizer.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return _CombinedState(*(optimizer.state for optimizer in self.by_name.values()))

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self._step(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.by_name.values():
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {name: optimizer.state_dict() for name, optimizer in self.by_name.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, optimizer in self.by_name.items():
            optimizer.load_state_dict(state_dict[name])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise TrainingError("There are several optimizers. Add it to trainer.optimizers[name].")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class _CombinedState(collections.ChainMap[Tensor, Any]):
    """The `state` of several optimizers, by parameter."""

    def __getitem__(self, parameter: Tensor) -> Any:
        # An optimizer's state is a defaultdict, so the first would answer for every parameter.
        return next((state[parameter] for state in self.maps if parameter in state), {})

    def clear(self) -> None:
        for state in self.maps:
            state.clear()


class CombinedScheduler(Mapping[str, Any]):
    """The schedulers by name, with `step` for those of the active optimizers."""

    def __init__(
        self, by_name: dict[str, Any], optimizer: Optimizer, step: Callable[[], None]
    ) -> None:
        self.by_name, self.optimizer, self.step = by_name, optimizer, step

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def __getitem__(self, name: str) -> Any:
        return self.by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def __len__(self) -> int:
        return len(self.by_name)
