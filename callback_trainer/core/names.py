"""How events and callback methods are spelt."""

import difflib
import functools
import re

KINDS = ("pre", "around", "post")
_METHOD_NAME = re.compile(r"(pre|around|post)_(\w+)_callback")


def canonical(name: str) -> str:
    return name.replace("_", "-")


def event_of_method(name: str) -> str | None:
    """`pre_step_callback` gives `pre-step`; any other kind of name gives `None`."""
    match = _METHOD_NAME.fullmatch(name)
    return canonical(f"{match[1]}-{match[2]}") if match else None


def method_of_event(event: str) -> str:
    return f"{event.replace('-', '_')}_callback"


@functools.lru_cache(maxsize=4096)
def near_miss(name: str, events: frozenset[str]) -> str | None:
    """The callback method that `name` was probably meant to be."""
    valid = [method_of_event(event) for event in events]
    if name.startswith("_") or any(name == v or name.startswith(f"{v}_") for v in valid):
        return None
    if f"{name}_callback" in valid:
        return f"{name}_callback"
    return next(iter(difflib.get_close_matches(name.lower(), valid, n=1, cutoff=0.88)), None)
