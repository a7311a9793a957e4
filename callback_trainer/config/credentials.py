"""Keeping the credentials of a store out of recipes, checkpoints and messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "<hidden>"
# Stores name their secrets in too many ways to list, so these are the texts that may be shown.
_PUBLIC_OPTIONS = {
    "account_name",
    "acl",
    "addressing_style",
    "endpoint_url",
    "host",
    "mode",
    "profile",
    "project",
    "region_name",
    "signature_version",
    "target_protocol",
}
# A name without a password is no secret, but for http, where it is how a token is passed.
_SECRET_IN_URL = re.compile(
    r"(?<=://)[^/@:\s]*:(?!\d+/|/)[^\s?]*(?=@)"
    r"|(?:(?<=http://)|(?<=https://))[^/@\s]+(?=@)"
    r"|(?<=\?)[^\s=]+=\S+"
)


def hide_in_url(url: str) -> str:
    """Without its user and password, and without its query, which may be a signature."""
    return _SECRET_IN_URL.sub(HIDDEN, url) if "://" in url else url


def hide_in_options(options: Mapping[str, Any]) -> dict[str, Any]:
    hidden = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            value = hide_in_options(value)
        elif name in _PUBLIC_OPTIONS and isinstance(value, str):
            value = hide_in_url(value)
        elif not isinstance(value, bool | int | float | None) or _names_a_secret(name, value):
            value = HIDDEN
        hidden[name] = value
    return hidden


def _names_a_secret(name: str, value: Any) -> bool:
    """YAML reads a password of digits as a number."""
    return type(value) is int and bool(re.search("key|pass|secret|token", str(name).lower()))


def hide_in_spec(spec: Mapping[str, Any]) -> dict[str, Any]:
    """An entry of a recipe's `callbacks`, as it may be written down."""
    ((name, arguments),) = spec.items()
    if not name.endswith("Mirror") or not isinstance(arguments, Mapping):
        return dict(spec)
    shown = dict(arguments)
    if isinstance(shown.get("url"), str):
        shown["url"] = hide_in_url(shown["url"])
    if isinstance(shown.get("options"), Mapping):
        shown["options"] = hide_in_options(shown["options"])
    return {name: shown}


def without_hidden(url: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """What is left to connect with, for settings that come from a written recipe."""
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            kept[name] = without_hidden("", value)[1]
        elif isinstance(value, str):
            if value != HIDDEN:
                kept[name] = without_hidden(value, {})[0]
        else:
            kept[name] = value
    return url.replace(f"{HIDDEN}@", "").replace(f"?{HIDDEN}", ""), kept


def hide_in_text(text: str, url: str, options: Mapping[str, Any]) -> str:
    """A store's own message, which may quote what it was given."""
    secrets = {form for secret in _secrets(url, options) for form in (secret, unquote(secret))}
    for secret in sorted(secrets, key=len, reverse=True):
        if secret:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", HIDDEN, text)
    return text


def _secrets(url: str, options: Mapping[str, Any]) -> Iterator[str]:
    for secret in _SECRET_IN_URL.findall(url):
        yield from (secret, *re.split("[:&/]", secret))
    shown = hide_in_options(options)
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets("", value)
        elif shown[name] == HIDDEN:
            yield from map(str, value if isinstance(value, list | tuple) else [value])
        elif isinstance(value, str):
            yield from _secrets(value, {})
