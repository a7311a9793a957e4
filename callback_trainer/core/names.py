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
    """The callback method of which `name` is a misspelling.

    That is one typing slip from it, or two if the kind is right. Capitals and underscores do not
    count, and `before` and `after` stand for `pre` and `post`.
    """
    methods = sorted(map(method_of_event, events))
    if name in methods or name.startswith(("_", *(f"{method}_" for method in methods))):
        return None
    by_letters = {method.replace("_", ""): method for method in methods}
    letters = re.sub("^after", "post", re.sub("^before", "pre", name.lower().replace("_", "")))
    for close in difflib.get_close_matches(letters, by_letters, n=1, cutoff=0.8):
        if _slips(letters, close) <= (2 if letters.startswith(KINDS) else 1):
            return by_letters[close]
    return None


def _slips(one: str, other: str) -> int:
    """How many letters must be added, dropped, changed or swapped to make the words equal."""

    @functools.cache
    def from_places(i: int, j: int) -> int:
        if i == len(one) or j == len(other):
            return len(one) - i + len(other) - j
        if one[i] == other[j]:
            return from_places(i + 1, j + 1)
        ways = [(i + 1, j), (i, j + 1), (i + 1, j + 1)]
        if one[i : i + 2] == other[j : j + 2][::-1]:
            ways.append((i + 2, j + 2))
        return 1 + min(from_places(*way) for way in ways)

    return from_places(0, 0)
