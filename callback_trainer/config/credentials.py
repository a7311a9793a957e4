"""What counts as a secret, and how it is kept out of files, logs, messages and trackers.

`hide` is for settings, where a value's name tells. `redact` is for free text, where only the
secrets that `remember` has seen can be recognised, and those in URLs.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any
from urllib.parse import quote, unquote

from pydantic import BaseModel, SecretBytes, SecretStr

HIDDEN = "<hidden>"
REFERENCE = re.compile(r"\$\{env:(\w+)\}")
"""Stands for an environment variable, and so is safe to show."""
Place = tuple[str, ...]
"""The names that lead to a value in nested settings."""

# The patterns for names match the end of a name in snake_case.
_SECRET_NAME = re.compile(
    r"""(^|_)(
        pass(word|wd|phrase)s? | secrets? | credentials? | auth | authorization | cookies?
        | webhook(_url)? | dsn | connection_string | pkey
        | (access|account|api|app|auth|client|encryption|licen[cs]e|private|secret|signing|ssh
            |subscription|wandb|openai)_?keys?(_id)?
        | (access|api|auth|bearer|bot|hf|hub|refresh|sas|session)_?tokens?
    )(_\d+)?$ | ^token$""",
    re.VERBOSE,
)
_VOCABULARY_NAME = re.compile(r"(^|_)(bos|cls|end|eos|eot|mask|pad|sep|start|stop|unk)_token$")
_TOKEN_NAME, _KEY_NAME = re.compile(r"_token$"), re.compile(r"(^|_)(key|pass|pwd|pat)$")
_OPAQUE = re.compile(r"[\w.~+/=:-]{8,}")  # which `<|end|>` and `Yes` are not
_WORDS = re.compile(r"([^\W\d_]{0,15}\d{0,4}([_./ @:-]|$))*")  # as in `eval_top5_accuracy`
# Stores name their secrets in too many ways to list, so these are the options that may be shown.
_PUBLIC_STORE_OPTIONS = {
    *("account_name", "host", "profile", "project", "user", "username", "key_filename"),
    *("acl", "addressing_style", "endpoint_url", "region_name", "signature_version"),
    *("cache_storage", "mode", "target_protocol"),
}
_SECRET_IN_URL = re.compile(
    r"""(?<=s3://)[^/@:\s]+:\S*(?=@)                    # a key, which may hold any character
    | (?<=://)[^/@:\s]*:(?!\d+/|/)[^\s?]*(?=@)          # user:password, but not host:port/
    | (?:(?<=http://)|(?<=https://))[^/@\s]+(?=@)       # a token in the place of a user
    | (?<=\?)(?=\S*?(?i:key|token|secret|sig|signature|credential|password|auth|code)=)[^\s'"]+
    | (?:(?<=hooks\.slack\.com/)|(?<=/api/webhooks/)|(?<=api\.telegram\.org/))[^\s'"]+""",
    re.VERBOSE,
)
_REPR = re.compile(r"[\w.]+\(.*\)|<\w[^<>]*>", re.DOTALL)
_ARGUMENT = re.compile(r"""\b(\w+)=(['"])(.*?)\2""")
_NEVER_SECRET = (bool, float, NoneType)
_PYDANTIC_MASK = "**********"
_SHORTEST, _UNMISTAKABLE = 4, 8
"""In free text, a shorter secret is not looked for, or only as a whole word."""
_remembered: set[str] = set()


def hide(settings: Any) -> Any:
    """Nested settings with `<hidden>` in the place of each secret."""

    def shown(place: Place, value: Any) -> Any:
        if isinstance(value, _NEVER_SECRET):
            return value
        if isinstance(value, SecretStr | SecretBytes):
            return value  # it hides itself
        if _is_secret(place, value) or _is_private_store_option(place, value):
            return value if isinstance(value, str) and REFERENCE.search(value) else HIDDEN
        text = str(value)  # an object is written as its `repr`, and a URL object as its URL
        hidden = hide_in_urls(_hide_arguments(text) if _REPR.fullmatch(text) else text)
        return value if hidden == text else hidden

    return map_values(settings, shown)


def hide_in_urls(text: str) -> str:
    """The text without the passwords, tokens and signatures of its URLs."""

    def shown(secret: re.Match[str]) -> str:
        is_reference = re.fullmatch(rf"([^&]*?{REFERENCE.pattern}&?)+", secret[0])
        return secret[0] if is_reference else HIDDEN

    return _SECRET_IN_URL.sub(shown, text) if "://" in text else text


def _hide_arguments(code: str) -> str:
    """Such as `Client(token="...")`, in an object's `repr` or in a traceback's source line."""

    def shown(argument: re.Match[str]) -> str:
        name, mark, value = argument.groups()
        return f"{name}={mark}{HIDDEN}{mark}" if _is_secret((name,), value) else argument[0]

    return _ARGUMENT.sub(shown, code)


def hidden_places(settings: Any) -> list[str]:
    """The dotted names of the values that were hidden when these settings were written."""
    places = []

    def note(place: Place, value: Any) -> Any:
        text = revealed(value)
        if isinstance(value, SecretStr | SecretBytes):
            is_hidden = text in (HIDDEN, _PYDANTIC_MASK)
        elif isinstance(text, str) and text == HIDDEN:  # but in `added_tokens`, say, it is text
            is_hidden = may_be_secret(place) or _is_private_store_option(place, text)
        else:
            # pydantic's URL types spell `<hidden>` with percent signs.
            is_hidden = bool(re.search(rf"://\S*{HIDDEN}", unquote(str(text))))
        if is_hidden:
            places.append(".".join(re.split("[:.]", name)[-1] for name in place))
        return value

    map_values(settings, note)
    return list(dict.fromkeys(places))


def remember(settings: Any) -> None:
    """Have `redact` look for the secrets in these nested settings from now on."""

    def note(place: Place, value: Any) -> Any:
        text = revealed(value)
        if isinstance(value, SecretStr | SecretBytes) or _is_secret(place, value):
            _remember_text(str(text))
            _remember_text(str(text).removeprefix("Bearer "))
        elif _is_private_store_option(place, text) and len(str(text)) >= _UNMISTAKABLE:
            _remember_text(str(text))
        if "://" in str(text):
            for secret in _SECRET_IN_URL.findall(str(text)):
                _remember_text(secret)
                _remember_text(secret.partition(":")[2])
                for name, given in re.findall(r"([^&=]+)=([^&]+)", secret):
                    if len(given) >= _UNMISTAKABLE or _is_secret((name,), given):
                        _remember_text(given)
        return value

    map_values(settings, note)


def _remember_text(secret: str) -> None:
    if len(secret) >= _SHORTEST and HIDDEN not in secret and not REFERENCE.search(secret):
        _remembered.update((secret, unquote(secret), quote(secret, safe=""), repr(secret)[1:-1]))


def redact(text: str) -> str:
    """A message or a traceback, without the secrets that it may quote."""
    text = hide_in_urls(_hide_arguments(text))
    for secret in sorted(_remembered, key=len, reverse=True):
        if len(secret) >= _UNMISTAKABLE:
            text = text.replace(secret, HIDDEN)
        elif secret in text:
            text = re.sub(rf"(?<![\w<]){re.escape(secret)}(?!\w)", HIDDEN, text)
    return text


def revealed(value: Any) -> Any:
    """The text in one of pydantic's secret types. Any other value stays as it is."""
    if isinstance(value, SecretBytes):
        return value.get_secret_value().decode(errors="replace")
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def may_be_secret(place: Place) -> bool:
    """Whether a random text would be a secret under this name."""
    return _is_secret(place, "x7Kq2mZ9")


def _is_secret(place: Place, value: Any) -> bool:
    if not place or isinstance(value, _NEVER_SECRET) or (isinstance(value, str) and not value):
        return False
    if _SECRET_NAME.search(_snake_case(place[-1])):
        return True
    if isinstance(value, str) and _holds_secrets(place):
        return True
    # The rest of the names have other uses too, as in `think_token` and `label_key`.
    name = _snake_case(place[-1])
    if not isinstance(value, str) or _VOCABULARY_NAME.search(name):
        return False
    if _TOKEN_NAME.search(name):
        return bool(_OPAQUE.fullmatch(value))
    return bool(_KEY_NAME.search(name)) and len(value) >= 8 and not _WORDS.fullmatch(value)


def _holds_secrets(place: Place) -> bool:
    """Whether the value is within one such as `credentials`. A callback's name says nothing."""
    outer = place[2:-1] if place[0] == "callbacks" else place[:-1]
    return any(_SECRET_NAME.search(_snake_case(name)) for name in outer)


def _is_private_store_option(place: Place, value: Any) -> bool:
    names = itertools.pairwise(place[:-1])
    is_option = any(outer.endswith("Mirror") and inner == "options" for outer, inner in names)
    is_plain = isinstance(value, bool | int | float | None)
    return is_option and not is_plain and place[-1] not in _PUBLIC_STORE_OPTIONS


@functools.lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower()


def map_values(
    value: Any, change: Callable[[Place, Any], Any], place: Place = (), within: tuple[int, ...] = ()
) -> Any:
    """Apply `change` to the innermost values. What holds no changed value stays the same object.

    A model or a dataclass that does hold one becomes a dict.
    """
    if type(value) in (str, int, float, bool, NoneType):  # most are, and the tests below are slow
        return change(place, value)
    if id(value) in within or callable(value):
        return value
    within = (*within, id(value))
    if isinstance(value, list | tuple | set | frozenset):
        if all(isinstance(item, int | float) for item in value):  # it may be long
            return value
        items = [map_values(item, change, place, within) for item in value]
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    if isinstance(value, Mapping | BaseModel):
        old = dict(value)
    elif dataclasses.is_dataclass(value):
        old = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return change(place, value)
    new = {key: map_values(item, change, (*place, str(key)), within) for key, item in old.items()}
    return value if all(new[key] is old[key] for key in old) else new
