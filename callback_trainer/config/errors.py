"""Errors in settings."""

from collections.abc import Callable

from pydantic import ValidationError

from ..core.errors import UserError
from .credentials import redact


class ConfigError(UserError):
    """A setting, a recipe or a part given to the trainer cannot be used."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))  # it may quote a setting


def explain(error: ValidationError, locate: Callable[[str], str] = lambda key: "") -> ConfigError:
    """pydantic's report, as one plain line per problem. `locate` says where a key was set."""
    lines = []
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            message = "This key is required."
        elif problem["type"] not in ("value_error", "unknown_key"):
            message += f", not {redact(repr(problem['input'])):.80}."
        place = locate(key.partition(".")[0] or problem.get("ctx", {}).get("key", ""))
        lines.append(f"{place}{key}: {message}" if key else f"{place}{message}")
    return ConfigError("\n".join(lines))
