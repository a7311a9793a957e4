"""A PyTorch trainer whose every stage fires callbacks that can rewrite its arguments and result."""

from .core.errors import CallbackError, UserError
from .core.markers import SET_NONE, Skip, priority
from .core.mixin import CallbackMixin, add_global_callback
from .core.wrapper import callback_wrapper

__version__ = "0.1.0"
__all__ = [
    "SET_NONE",
    "CallbackError",
    "CallbackMixin",
    "Skip",
    "UserError",
    "add_global_callback",
    "callback_wrapper",
    "priority",
]
