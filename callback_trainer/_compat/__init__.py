"""Every private name of torch, accelerate, transformers and peft that the package uses.

The modules here look a name up when it is needed, never on import. One that a later version has
renamed then costs a fast path, or gives an error that says so.
"""

import importlib.metadata
import pkgutil
from typing import Any

from ..core.errors import UserError


def find(path: str) -> Any:
    """The object at `module:attribute`, or `None` if the installed version lacks it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def require(path: str, purpose: str) -> Any:
    """The same, for a name without which `purpose` cannot be served."""
    found = find(path)
    if found is None:
        raise unsupported(path.replace(":", ".").partition(".")[0], path, purpose)
    return found


def unsupported(library: str, name: str, purpose: str) -> UserError:
    """The error for a private name that the installed `library` lacks."""
    return UserError(
        f"{purpose} needs {name}, which {library} {importlib.metadata.version(library)} lacks. "
        f"Install an earlier {library}, or a later callback_trainer."
    )
