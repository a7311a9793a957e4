"""transformers' `TrainingArguments` for a device that is already chosen."""

from typing import Any

import torch
from accelerate import PartialState

from . import require


def arguments_on(device: torch.device, **settings: Any) -> Any:
    """Left to itself, the class makes the first GPU current, and counts every GPU as its own."""
    cls = require("transformers:TrainingArguments", "A callback of transformers")
    arguments = cls.__new__(cls)
    vars(arguments)["_setup_devices"] = device  # a cached property
    arguments.distributed_state = PartialState()
    arguments._n_gpu = int(device.type != "cpu")
    arguments.__init__(**settings)
    return arguments
