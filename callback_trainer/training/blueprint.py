"""How a trainer was built, to tell later changes from what its parts were made with."""

from collections.abc import Iterable
from typing import Any

from ..config.schema import TrainerConfig
from ..core.wrapper import is_overridden

_FIXED = (
    *("batch_size", "gradient_accumulation_steps", "shuffle", "num_workers", "iterable_sharding"),
    *("eval_batch_size", "drop_last", "no_decay", "warmup_ratio"),
    *("shard_size", "tensor_parallel"),
    *("optimizer", "fused_optimizer", "learning_rate", "weight_decay", "scheduler", "warmup_steps"),
    *("seed", "device", "mixed_precision", "compile", "strategy", "hooks", "callbacks"),
)
"""The keys from which parts are built."""


class Blueprint:
    def __init__(self) -> None:
        self.overridden: frozenset[str] = frozenset()
        """The stages for which the class has methods of its own."""
        self.callbacks_of_recipe: list[Any] = []
        self.total_steps: int | None = None
        """As it was when the schedulers were made."""
        self.is_complete = False
        """The constructor has returned, a subclass's too, and post-init has fired."""
        self.own_names: frozenset[str] = frozenset()
        """Of the constructor's arguments, those that the class has an attribute for itself."""
        self._settings: dict[str, Any] = {}

    def note_class(self, cls: type, methods: list[str]) -> None:
        self.overridden = frozenset(name for name in methods if is_overridden(cls, name))

    def note_callback_of_recipe(self, entry: Any) -> None:
        self.callbacks_of_recipe.append(entry)

    def note_schedulers(self, total_steps: int | None) -> None:
        self.total_steps = total_steps

    def note_settings(self, config: TrainerConfig, keys: tuple[str, ...] = _FIXED) -> None:
        self._settings |= {key: getattr(config, key) for key in keys}

    def note_complete(self, attributes: Iterable[str]) -> None:
        self.is_complete, self.own_names = True, frozenset(attributes)

    def changed_key(self, config: TrainerConfig) -> str | None:
        """A key that has another value by now, to no effect."""
        for key, value in self._settings.items():
            if getattr(config, key) != value:
                return key
        return None
