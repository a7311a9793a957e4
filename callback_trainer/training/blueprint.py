"""How a trainer was built, to tell later changes from what its parts were made with."""

from collections.abc import Iterable
from typing import Any

from ..config.errors import ConfigError
from ..config.schema import TrainerConfig


class Blueprint:
    """The settings and the recipe's callbacks that a trainer was built with."""

    def __init__(self) -> None:
        self.callbacks_of_recipe: list[Any] = []
        self.is_built = False
        """`Trainer.__init__` has made all parts."""
        self.is_complete = False
        """A subclass's constructor has returned too, and post-init has fired."""
        self._settings: dict[str, Any] = {}

    def fix(self, config: TrainerConfig, keys: Iterable[str]) -> None:
        """Parts have been built from these keys."""
        self._settings |= {key: getattr(config, key) for key in keys}

    def refuse_changes(self, config: TrainerConfig) -> None:
        for key, value in self._settings.items():
            if getattr(config, key) != value:
                raise ConfigError(
                    f"config.{key} was changed after the trainer was built, which has no effect. "
                    "Change it in a pre-init callback, or build a new trainer."
                )
