"""A PyTorch trainer whose every stage fires callbacks that can rewrite its arguments and result.

Only the callback system loads with the package. The rest, and torch with it, loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .core.errors import CallbackError, UserError
from .core.handles import Handle
from .core.markers import SET_NONE, Skip, priority
from .core.mixin import CallbackMixin, add_global_callback
from .core.wrapper import callback_wrapper

if TYPE_CHECKING:
    from .checkpoint.errors import CheckpointError
    from .config.errors import ConfigError
    from .config.hooks import CheckpointHook, HooksConfig, LossLog, OtherLog, TrainStepHook
    from .config.recipes import build_trainer
    from .config.schema import TrainerConfig
    from .training.decorators import every, main_process_only, training_only
    from .training.errors import TrainingError
    from .training.state import Control, TrainerState
    from .training.trainer import Trainer

__version__ = "0.1.0"

_LAZY = {
    "checkpoint.errors": ["CheckpointError"],
    "config.errors": ["ConfigError"],
    "config.hooks": ["CheckpointHook", "HooksConfig", "LossLog", "OtherLog", "TrainStepHook"],
    "config.recipes": ["build_trainer"],
    "config.schema": ["TrainerConfig"],
    "training.decorators": ["every", "main_process_only", "training_only"],
    "training.errors": ["TrainingError"],
    "training.state": ["Control", "TrainerState"],
    "training.trainer": ["Trainer"],
}

__all__ = [
    "SET_NONE",
    "CallbackError",
    "CallbackMixin",
    "CheckpointError",
    "CheckpointHook",
    "ConfigError",
    "Control",
    "Handle",
    "HooksConfig",
    "LossLog",
    "OtherLog",
    "Skip",
    "TrainStepHook",
    "Trainer",
    "TrainerConfig",
    "TrainerState",
    "TrainingError",
    "UserError",
    "add_global_callback",
    "build_trainer",
    "callback_wrapper",
    "every",
    "main_process_only",
    "priority",
    "training_only",
]

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
