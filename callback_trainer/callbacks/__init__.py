"""Built-in callbacks. They use only what any user's callback can."""

from .early_stopping import EarlyStopping
from .ema import EMA
from .generate_samples import GenerateSamples
from .lora import LoRA
from .mixup import Mixup
from .nan_guard import NaNGuard
from .profile import Profile
from .rollback import Rollback
from .swa import SWA
from .time_limit import TimeLimit

__all__ = [
    "EMA",
    "SWA",
    "EarlyStopping",
    "GenerateSamples",
    "LoRA",
    "Mixup",
    "NaNGuard",
    "Profile",
    "Rollback",
    "TimeLimit",
]
