"""A chat template as a black box: what it writes before an answer, and what ends one.

Both are learnt from small chats with marks for their texts, so no model needs a rule of its own.
"""

import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..images import IMAGE_MARK
from .turns import Turn

S = TypeVar("S", str, list[str])
_TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Looks.",
        "parameters": {"type": "object", "properties": {"at": {"type": "string"}}},
    },
}


def mark(number: int) -> str:
    """Text to find a place by. Digits come through escaping, trimming and changes of case."""
    return f"80719346{number:06}50862"


class Spelling(NamedTuple):
    """One of the forms in which templates want a turn."""

    parts: bool
    """Content is a list of parts, and not text."""
    text_arguments: bool
    """A call's arguments are JSON text, and not an object."""
    empty_content: bool
    """A turn that only calls tools has an empty content, and not none."""
    images: bool = False
    """Each `IMAGE_MARK` in the content is a part for an image."""

    def spell(self, turn: Turn) -> Turn:
        spelt = dict(turn)
        if self.images and IMAGE_MARK in turn["content"]:
            pieces = filter(None, re.split(f"({IMAGE_MARK})", turn["content"]))
            spelt["content"] = [
                {"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece}
                for piece in pieces
            ]
        elif self.parts:
            spelt["content"] = [{"type": "text", "text": turn["content"]}]
        if self.text_arguments and "tool_calls" in turn:
            spelt["tool_calls"] = [_with_text_arguments(call) for call in turn["tool_calls"]]
        if not self.empty_content and "tool_calls" in turn and not turn["content"]:
            spelt["content"] = None
        return spelt


SPELLINGS = [Spelling(*s) for s in itertools.product((False, True), (False, True), (True, False))]
IMAGE_SPELLINGS = [spelling._replace(images=True) for spelling in SPELLINGS if spelling.parts]


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


class TurnEnding(NamedTuple):
    """How a template closes an assistant's turn."""

    stop: str | None
    """The token with which the assistant stops, if the template writes one."""
    header: str
    """What stands between the turn and the text of the next."""


class Template:
    """The tokenizer's template with one row's options, in one spelling.

    `endings` is a memo that the templates of many rows share.
    """

    def __init__(
        self,
        tokenizer: Any,
        stops: Collection[str],
        options: Mapping[str, Any],
        spelling: Spelling,
        endings: dict[Any, TurnEnding],
    ) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._options = {**options, "add_generation_prompt": False}
        self._spelling, self._endings = spelling, endings
        self._kind = spelling, repr({**options, "tools": "tools" in options})
        self.writes_images = spelling.images

    def render(self, turns: Sequence[Turn], **options: Any) -> str:
        return str(self._apply(turns, tokenize=False, **options))

    def render_all(self, chats: Sequence[Sequence[Turn]]) -> list[str]:
        spelt = [list(map(self._spelling.spell, turns)) for turns in chats]
        return list(self._tokenizer.apply_chat_template(spelt, tokenize=False, **self._options))

    def tokens(self, turns: Sequence[Turn]) -> list[int]:
        return list(self._apply(turns, return_dict=False))

    def leaves_out_tools(self, turns: Sequence[Turn], text: str) -> bool:
        try:
            return "tools" in self._options and self.render(turns, tools=None) == text
        except Exception:  # a template that cannot do without them reads them
            return False

    def _apply(self, turns: Sequence[Turn], **options: Any) -> Any:
        options = {**self._options, **options}
        return self._tokenizer.apply_chat_template(
            list(map(self._spelling.spell, turns)), **options
        )

    def check_spelling(self, turns: Sequence[Turn], text: str) -> None:
        """Given a list or an object where it wants text, a template may print Python's form."""
        if self._spelling.parts and re.search(r"""["']text["']""", self._probe([_turn("user", 0)])):
            raise TypeError("it takes no parts")
        calls = [call for turn in turns for call in turn.get("tool_calls", ())]
        given = [call["function"]["arguments"] for call in calls]
        quoted = "".join(turn["content"] for turn in turns)
        if any(a and repr(a) in text and repr(a) not in quoted for a in given):
            raise TypeError("it takes no object as a call's arguments")

    def prompt(self, turns: Sequence[Turn]) -> str:
        """All that the model is given when it is to answer `turns`."""
        prompted = self.render(turns, add_generation_prompt=True) if turns else ""
        source = self._tokenizer.get_chat_template(tools=self._options.get("tools"))
        if turns and "add_generation_prompt" in source:
            return prompted
        answer = {"role": "assistant", "content": mark(999_999)}
        header = self.render([*turns, answer]).partition(answer["content"])[0]
        return prompted if header.strip() == prompted.strip() else header

    def ending(self, calls: bool, next_role: str | None) -> TurnEnding:
        """How an assistant's turn ends, by whether it calls tools and by who speaks next."""
        key = self._kind, calls, next_role
        if key not in self._endings:
            self._endings[key] = self._find_ending(calls, next_role)
        return self._endings[key]

    def _find_ending(self, calls: bool, next_role: str | None) -> TurnEnding:
        last = self._tail(calls, None)
        followed = self._tail(calls, next_role or ("tool" if calls else "user"))
        # What follows the answer in both places closes it. The rest opens the next turn, or
        # closes the whole chat.
        shared = shared_start(last, followed)
        tail = last if next_role is None else followed
        header = "" if next_role is None else "".join(followed[len(shared) :])
        stops = set(self._stops)
        if calls:
            stops |= {self.ending(False, role).stop or "" for role in (None, "user")}
        text_is_closed = bool(self._markers(self._tail(False, None)))

        closers = self._markers(shared) if text_is_closed else []
        if text_is_closed and (calls or not closers):
            closers = [*closers, *(piece for piece in tail[len(shared) :] if piece in stops)]
        if closers:
            return TurnEnding(
                next((piece for piece in closers if piece in stops), closers[-1]), header
            )
        # Some models stop with the token that opens the next turn.
        after = [piece for piece in tail[len(shared) :] if piece.strip()][:1]
        is_token = after and after[0] in self._tokenizer.get_added_vocab()
        return TurnEnding(after[0] if is_token else None, header)

    def _markers(self, pieces: list[str]) -> list[str]:
        """The added tokens among `pieces`, up to the one with which turns open."""
        added = self._tokenizer.get_added_vocab()
        start = self._pieces(self._probe([_turn("user", 0)]).partition(mark(0))[0])
        skipped = {self._tokenizer.bos_token, *self._stops}
        first = next((piece for piece in start if piece.strip() and piece not in skipped), None)
        opener = first if first in added else None
        before = itertools.takewhile(lambda piece: piece != opener, pieces)
        return [piece for piece in before if piece in added and piece.strip()]

    def _tail(self, calls: bool, next_role: str | None) -> list[str]:
        """The tokens behind an answer's last words, up to the next turn's text."""
        turns = [_turn("user", 0), _turn("assistant", 1)]
        if calls:
            function = {"name": "look", "arguments": {"at": mark(1)}}
            call = {"type": "function", "id": "call00001", "function": function}
            turns[1] = {"role": "assistant", "content": "", "tool_calls": [call]}
        if next_role == "tool":
            turns.append(_turn("tool", 2) | {"name": "look", "tool_call_id": "call00001"})
        elif next_role:
            turns.append(_turn(next_role, 2))
        return self._pieces(self._probe(turns).rpartition(mark(1))[2].partition(mark(2))[0])

    def _probe(self, turns: list[Turn]) -> str:
        return self.render(turns, tools=[_TOOL] if "tools" in self._options else None)

    def _pieces(self, text: str) -> list[str]:
        """`text` as its added tokens, and single characters between them."""
        added = sorted((t for t in self._tokenizer.get_added_vocab() if t in text), key=len)
        tokens = [re.escape(token) for token in reversed(added) if token.strip()]
        return re.findall("|".join([*tokens, "."]), text, re.DOTALL)


def _turn(role: str, number: int) -> Turn:
    return {"role": role, "content": mark(number)}


def shared_start(one: S, other: S) -> S:
    differing = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differing, min(len(one), len(other)))]
