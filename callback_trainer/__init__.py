"""A PyTorch trainer whose every stage fires callbacks that can rewrite its arguments and result.

Only the callback system loads with the package. The rest, and torch with it, loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .core.errors import CallbackError, UserError
from .core.handles import Handle
from .core.markers import SET_NONE, Skip, only_watches, priority
from .core.mixin import CallbackMixin, add_global_callback
from .core.wrapper import callback_wrapper

if TYPE_CHECKING:
    from .callbacks.base import PerTrainer
    from .callbacks.early_stopping import EarlyStopping
    from .callbacks.ema import EMA
    from .callbacks.generate_samples import GenerateSamples
    from .callbacks.lora import LoRA
    from .callbacks.mixup import Mixup
    from .callbacks.nan_guard import NaNGuard
    from .callbacks.profile import Profile
    from .callbacks.rollback import Rollback
    from .callbacks.swa import SWA
    from .callbacks.time_limit import TimeLimit
    from .checkpoint.errors import CheckpointError, writing
    from .checkpoint.folders import set_aside
    from .checkpoint.for_callbacks import pin_checkpoints, verify_checkpoint
    from .checkpoint.frozen_base import stored_weight_shapes
    from .checkpoint.names import plain_name
    from .config.errors import ConfigError
    from .config.hooks import CheckpointHook, HooksConfig, LossLog, OtherLog, TrainStepHook
    from .config.imports import import_extra
    from .config.recipes import build_trainer
    from .config.run_files import replace_text
    from .config.schema import Count, Interval, Positive, Rate, TrainerConfig
    from .data.batches import IGNORED_LABEL
    from .data.combinations import Mix, Zip
    from .diagnostics.precision_checker import NonFiniteError, PrecisionChecker
    from .diagnostics.trace import trace_callbacks
    from .distributed.placement.meta_init import load_shards
    from .errors import TrainingError
    from .export.merge import merge_adapters
    from .integrations.mirror.callback import Mirror
    from .integrations.trackers.callback import Track
    from .metrics.media import Histogram, Image, Table, Text
    from .metrics.meters import Weighted
    from .randomness import preserved_randomness
    from .tasks.distill import DistillConfig, DistillTrainer
    from .tasks.dpo import DPOConfig, DPOTrainer
    from .tasks.grpo import GRPOConfig, GRPOTrainer
    from .tasks.kto import KTOConfig, KTOTrainer
    from .tasks.reward import RewardConfig, RewardTrainer
    from .tasks.sft import CausalLMConfig, CausalLMTrainer
    from .tensors import map_tensors
    from .training.control import Control, Ending
    from .training.decorators import every, main_process_only, training_only
    from .training.model import in_training_mode
    from .training.state import TrainerState
    from .training.tools.learning_rate import LearningRateCurve
    from .training.trainer import Trainer

__version__ = "0.3.0"

_LAZY = {
    "diagnostics.precision_checker": ["NonFiniteError", "PrecisionChecker"],
    "diagnostics.trace": ["trace_callbacks"],
    "callbacks.early_stopping": ["EarlyStopping"],
    "callbacks.ema": ["EMA"],
    "callbacks.generate_samples": ["GenerateSamples"],
    "callbacks.lora": ["LoRA"],
    "callbacks.mixup": ["Mixup"],
    "callbacks.nan_guard": ["NaNGuard"],
    "callbacks.rollback": ["Rollback"],
    "callbacks.time_limit": ["TimeLimit"],
    "integrations.mirror.callback": ["Mirror"],
    "integrations.trackers.callback": ["Track"],
    "tasks.grpo": ["GRPOConfig", "GRPOTrainer"],
    "tasks.distill": ["DistillConfig", "DistillTrainer"],
    "tasks.kto": ["KTOConfig", "KTOTrainer"],
    "tasks.reward": ["RewardConfig", "RewardTrainer"],
    "tasks.sft": ["CausalLMConfig", "CausalLMTrainer"],
    "randomness": ["preserved_randomness"],
    "config.imports": ["import_extra"],
    "config.run_files": ["replace_text"],
    "data.batches": ["IGNORED_LABEL"],
    "data.combinations": ["Mix", "Zip"],
    "tasks.dpo": ["DPOConfig", "DPOTrainer"],
    "checkpoint.errors": ["CheckpointError", "writing"],
    "checkpoint.frozen_base": ["stored_weight_shapes"],
    "export.merge": ["merge_adapters"],
    "config.errors": ["ConfigError"],
    "config.hooks": ["CheckpointHook", "HooksConfig", "LossLog", "OtherLog", "TrainStepHook"],
    "config.recipes": ["build_trainer"],
    "config.schema": ["Count", "Interval", "Positive", "Rate", "TrainerConfig"],
    "training.decorators": ["every", "main_process_only", "training_only"],
    "distributed.placement.meta_init": ["load_shards"],
    "errors": ["TrainingError"],
    "training.control": ["Control", "Ending"],
    "callbacks.base": ["PerTrainer"],
    "checkpoint.folders": ["set_aside"],
    "checkpoint.for_callbacks": ["pin_checkpoints", "verify_checkpoint"],
    "checkpoint.names": ["plain_name"],
    "tensors": ["map_tensors"],
    "training.model": ["in_training_mode"],
    "callbacks.profile": ["Profile"],
    "callbacks.swa": ["SWA"],
    "metrics.media": ["Histogram", "Image", "Table", "Text"],
    "metrics.meters": ["Weighted"],
    "training.tools.learning_rate": ["LearningRateCurve"],
    "training.state": ["TrainerState"],
    "training.trainer": ["Trainer"],
}

__all__ = [
    "EMA",
    "IGNORED_LABEL",
    "SET_NONE",
    "SWA",
    "CallbackError",
    "CallbackMixin",
    "CausalLMConfig",
    "CausalLMTrainer",
    "CheckpointError",
    "CheckpointHook",
    "ConfigError",
    "Control",
    "Count",
    "DPOConfig",
    "DPOTrainer",
    "DistillConfig",
    "DistillTrainer",
    "EarlyStopping",
    "Ending",
    "GRPOConfig",
    "GRPOTrainer",
    "GenerateSamples",
    "Handle",
    "Histogram",
    "HooksConfig",
    "Image",
    "Interval",
    "KTOConfig",
    "KTOTrainer",
    "LearningRateCurve",
    "LoRA",
    "LossLog",
    "Mirror",
    "Mix",
    "Mixup",
    "NaNGuard",
    "NonFiniteError",
    "OtherLog",
    "PerTrainer",
    "Positive",
    "PrecisionChecker",
    "Profile",
    "Rate",
    "RewardConfig",
    "RewardTrainer",
    "Rollback",
    "Skip",
    "Table",
    "Text",
    "TimeLimit",
    "Track",
    "TrainStepHook",
    "Trainer",
    "TrainerConfig",
    "TrainerState",
    "TrainingError",
    "UserError",
    "Weighted",
    "Zip",
    "add_global_callback",
    "build_trainer",
    "callback_wrapper",
    "every",
    "import_extra",
    "in_training_mode",
    "load_shards",
    "main_process_only",
    "map_tensors",
    "merge_adapters",
    "only_watches",
    "pin_checkpoints",
    "plain_name",
    "preserved_randomness",
    "priority",
    "replace_text",
    "set_aside",
    "stored_weight_shapes",
    "trace_callbacks",
    "training_only",
    "verify_checkpoint",
    "writing",
]

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
