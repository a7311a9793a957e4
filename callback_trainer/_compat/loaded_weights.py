"""Which of a model's weights transformers has read from files."""

from torch import Tensor


def was_loaded(weight: Tensor) -> bool:
    """If the mark is renamed, no weight has it, and models are told apart by their names."""
    return hasattr(weight, "read") or getattr(weight, "_is_hf_initialized", False)
