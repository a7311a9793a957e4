"""Where the assistant speaks in a chat that its template has written out.

Each turn's text gets a mark, so that it can be found whatever it says and whatever the template
does to earlier turns. An answer starts where the prompt that the model would be given ends. It
ends with the first stop token behind its last words.
"""

import bisect
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..images import IMAGE_MARK
from .template import Template, mark, shared_start
from .turns import Turn

# Before which character a mark goes: the first, or the first behind a tag that templates look for,
# or the first behind any images. By the last rule, a turn of images alone gets no mark.
_IMAGES = rf"(\s|{IMAGE_MARK})*"
_PLACES = tuple(
    map(re.compile, (r"\s*", r"\s*(<[^>]*>)?", rf"(?!{IMAGE_MARK}{_IMAGES}\Z){_IMAGES}"))
)


class Unsure(Exception):
    """The template does something that leaves the assistant's tokens in doubt."""


class Span(NamedTuple):
    """The characters of a written chat that one answer takes up."""

    start: int
    end: int
    stop: str | None
    """The token that generation should stop at, if the template closes the turn with one."""


class WrittenChat(NamedTuple):
    """A chat as its template writes it."""

    text: str
    spans: dict[int, Span]
    """By the index of each turn to learn."""
    dropped: Collection[int] = ()
    """The indices of the turns whose words are not in the text."""


def find_spans(template: Template, turns: Sequence[Turn]) -> WrittenChat:
    text = template.render(turns)
    template.check_spelling(turns, text)
    for place in _PLACES:
        chat = _MarkedChat(template, turns, place)
        if chat.unmarked() == text:
            chat.check_nothing_is_lost()
            spans = {index: chat.span(index) for index in answers_to_learn(turns)}
            return WrittenChat(text, spans, chat.dropped)
    raise Unsure("what it writes depends on the very words of a message")


def answers_to_learn(turns: Sequence[Turn]) -> list[int]:
    return [i for i, turn in enumerate(turns) if _is_answer(turn) and turn.get("weight", 1)]


def _is_answer(turn: Turn) -> bool:
    return bool(turn["role"] == "assistant")


def _marked(turn: Turn, index: int, place: re.Pattern[str]) -> Turn:
    """An answer is marked at its end, and any other turn at its start."""
    content = turn["content"]
    start = place.match(content)
    if start is None or (not content.strip() and turn["role"] not in ("user", "tool")):
        return turn
    at = len(content.rstrip()) if _is_answer(turn) else start.end()
    return turn | {"content": content[:at] + mark(index) + content[at:]}


class _MarkedChat:
    """A chat that was written out with a mark in each turn."""

    def __init__(self, template: Template, turns: Sequence[Turn], place: re.Pattern[str]) -> None:
        self.template = template
        self.turns = [_marked(turn, index, place) for index, turn in enumerate(turns)]
        self.text = template.render(self.turns)
        self.indices = {mark(index): index for index in range(len(turns))}
        self.marks = list(re.finditer("|".join(self.indices), self.text))
        self.places = {self.indices[found[0]]: found.start() for found in self.marks}
        marked = [index for index, turn in enumerate(turns) if turn is not self.turns[index]]
        self.dropped = [index for index in marked if index not in self.places]

    def unmarked(self) -> str:
        return re.sub("|".join(self.indices), "", self.text)

    def check_nothing_is_lost(self) -> None:
        for index in self.dropped:
            turn = self.turns[index]
            # The user may allow these two. Templates take the words before a call for thoughts.
            if turn["role"] not in ("system", "developer") and "tool_calls" not in turn:
                raise Unsure(f"it leaves out message {index + 1} ({turn['role']})")
        for index, turn in enumerate(self.turns):
            for number in range(len(turn.get("tool_calls", ()))):
                if self._behind_call(index, number) is None:
                    raise Unsure(f"it leaves out a tool call of message {index + 1}")

    def _behind_call(self, index: int, number: int) -> str | None:
        """All of the chat that follows a call's arguments, if the template writes those."""
        turn = self.turns[index]
        calls = list(turn["tool_calls"])
        changed = calls[number]["function"] | {"arguments": {"at": mark(len(self.turns))}}
        calls[number] = calls[number] | {"function": changed}
        turns = [*self.turns[:index], turn | {"tool_calls": calls}, *self.turns[index + 1 :]]
        _, found, rest = self.template.render(turns).rpartition(mark(len(self.turns)))
        return rest if found else None

    def span(self, index: int) -> Span:
        start = self._start(index)
        next_role, limit = self._next_turn(index, start)
        calls = "tool_calls" in self.turns[index]
        ending = self.template.ending(calls, next_role)
        if ending.stop is not None:
            _, found, rest = self._behind_answer(index, start).partition(ending.stop)
            end = len(self.text) - len(rest)
            is_found = bool(found) and self.text.endswith(found + rest) and start < end <= limit
        else:
            if self.template.writes_images:  # some stand between the next header and its text
                limit = self.text.rfind(ending.header, start, limit) + len(ending.header)
            end = start + len(self.text[start:limit].removesuffix(ending.header).rstrip())
            is_found = self.text.endswith(ending.header, 0, limit)
        if not is_found:
            raise Unsure(f"it does not end message {index + 1} as it ends other answers")
        inside = {other for other, place in self.places.items() if start <= place < end}
        if inside != {index}.intersection(self.places):
            raise Unsure(f"it mixes the text of message {index + 1} with another's")
        # An earlier turn may close with a token that also stands within answers.
        stop = ending.stop and (self.template.ending(calls, None).stop or ending.stop)
        return Span(self._without_marks(start), self._without_marks(end), stop)

    def _behind_answer(self, index: int, start: int) -> str:
        if calls := self.turns[index].get("tool_calls"):
            return self._behind_call(index, len(calls) - 1) or ""
        return self.text[self.places.get(index, start) :]

    def _start(self, index: int) -> int:
        earlier = self.turns[:index]
        prompt = self.template.prompt(earlier)
        if self.text.startswith(prompt):
            return len(prompt)
        # Earlier answers were rewritten, or the prompt opens a thought that this answer lacks.
        # Line the two texts up at the last message that is not an answer.
        anchors = [i for i in range(index) if i in self.places and not _is_answer(self.turns[i])]
        here = self.places[anchors[-1]] if anchors else 0
        there = prompt.rfind(mark(anchors[-1])) if anchors else 0
        agreed = shared_start(prompt[there:], self.text[here:])
        history = shared_start(prompt, self.template.render(earlier) if earlier else "")
        if there < 0 or there + len(agreed) < len(history):
            raise Unsure(f"what it writes before message {index + 1} changes when that is added")
        return here + len(re.sub(r"<[^<>\s]*\Z", "", agreed))  # <think> and </think> start alike

    def _next_turn(self, index: int, start: int) -> tuple[str | None, int]:
        """Who speaks after an answer, and where their text begins."""
        answers = (i for i in range(index + 1, len(self.turns)) if _is_answer(self.turns[i]))
        next_answer = next(answers, len(self.turns))
        between = [i for i in range(index + 1, next_answer) if self.places.get(i, -1) >= start]
        if between:
            first = min(between, key=self.places.__getitem__)
            return self.turns[first]["role"], self.places[first]
        if next_answer < len(self.turns):
            return "assistant", self._start(next_answer)
        return None, len(self.text)

    def _without_marks(self, position: int) -> int:
        before = bisect.bisect_left(self.marks, position, key=re.Match.start)
        return position - before * len(mark(0))
