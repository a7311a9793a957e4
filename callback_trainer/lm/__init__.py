"""The toolkit for language tasks. docs/writing-a-task.md shows how to build one on it."""

from ..data.batches import IGNORED_LABEL
from .config import LMConfig
from .data.cells import DataError
from .data.pairs import pad_pairs
from .data.tokenize import Example
from .pair_trainer import PairTrainer
from .reference import ReferenceTrainer
from .rl.config import RolloutConfig
from .rl.prompts import Prompt
from .rl.trainer import RolloutTrainer
from .sampling.completion import Completion
from .sampling.sampler import Sampler
from .student import StudentConfig, StudentTrainer
from .trainer import LMTrainer
from .vision.trainer import VisionTrainer

__all__ = [
    "IGNORED_LABEL",
    "Completion",
    "DataError",
    "Example",
    "LMConfig",
    "LMTrainer",
    "PairTrainer",
    "Prompt",
    "ReferenceTrainer",
    "RolloutConfig",
    "RolloutTrainer",
    "Sampler",
    "StudentConfig",
    "StudentTrainer",
    "VisionTrainer",
    "pad_pairs",
]
