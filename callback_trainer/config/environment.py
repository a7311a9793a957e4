"""Settings that come from the environment, written as `${env:NAME}`."""

import os
import re
from pathlib import PurePath
from typing import Any

from pydantic import AnyUrl

from .credentials import REFERENCE, Place, map_values, may_be_secret, remember, revealed
from .errors import ConfigError

_REFERENCE_OR_ESCAPE = re.compile(rf"(\$?){REFERENCE.pattern}")
_SHELL_VARIABLE = re.compile(r"\$\{(\w+)\}")


class References(dict[tuple[str, str], str]):
    """A config's texts with references, as written, by their key and what they became."""

    def resolve(self, key: str, value: Any) -> Any:
        """The value of a key, with the environment's values in the place of its references."""

        def resolved(place: Place, text: Any) -> Any:
            if not isinstance(text, str) or "${" not in text:
                return text
            if (variable := _SHELL_VARIABLE.fullmatch(text)) and may_be_secret(place):
                raise ConfigError(
                    f"{'.'.join(place)}: to take it from the environment, write "
                    f"${{env:{variable[1]}}}."
                )
            result = _REFERENCE_OR_ESCAPE.sub(lambda match: _look_up(match, place), text)
            if result != text:
                self[key, result] = text
            return result

        return map_values(value, resolved, (str(key),))

    def restore(self, values: dict[str, Any], only_secrets: bool = False) -> dict[str, Any]:
        """Dumped settings with their references again, or with those to secret variables."""

        def restored(place: Place, value: Any) -> Any:
            text = revealed(value)
            written = (
                self.get((place[0], str(text)))
                if isinstance(text, str | PurePath | AnyUrl)
                else None
            )
            if written is None:
                return value
            is_secret = any(may_be_secret((name,)) for name in REFERENCE.findall(written))
            return written if is_secret or not only_secrets else value

        return dict(map_values(values, restored) if self else values)


def _look_up(match: re.Match[str], place: Place) -> str:
    is_escaped, name = match.groups()
    if is_escaped:
        return match[0][1:]
    if name not in os.environ:
        raise ConfigError(
            f"{'.'.join(place)} comes from the environment variable {name}, which is not set. "
            "Set it, or give the value itself."
        )
    remember({name: os.environ[name]})
    return os.environ[name]
