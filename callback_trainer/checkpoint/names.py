"""Names within a model, as they are without compilation and activation checkpointing."""

from torch import nn

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """The name of a weight or a module, without the parts that wrappers add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def plain_modules(model: nn.Module) -> dict[str, nn.Module]:
    # A wrapper comes before the module inside it, which has the same plain name and replaces it.
    return {plain_name(path): part for path, part in model.named_modules(remove_duplicate=False)}
