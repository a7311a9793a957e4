"""The quick way to the answers of a plain chat.

Finding them by marks writes a chat out several times. Most templates only put fixed text around
the turns, so the marks are used once for each sequence of roles. A chat is then written once, and
if that gives the same fixed text around its own words, its answers lie where the marks did.
"""

import itertools
import re
from collections.abc import Sequence

from .spans import Span, WrittenChat, find_spans
from .template import Template, mark
from .turns import Turn

Shape = tuple[tuple[str, bool], ...]
"""For each turn, its role and whether it may be learnt."""
_PLAIN_KEYS = {"role", "content", "weight"}


def shape_of(turns: Sequence[Turn]) -> Shape | None:
    """`None` unless each turn has words and nothing else."""
    if all(turn.keys() <= _PLAIN_KEYS and turn["content"].strip() for turn in turns):
        return tuple((turn["role"], bool(turn.get("weight", 1))) for turn in turns)
    return None


class Outline:
    """The fixed text that a template puts around the turns of all chats of one shape."""

    def __init__(self, template: Template, shape: Shape) -> None:
        self.template = template
        words = [mark(500_000 + index) for index in range(len(shape))]  # unlike those of the spans
        turns: list[Turn] = [
            {"role": role, "content": content} | ({} if counts else {"weight": 0})
            for content, (role, counts) in zip(words, shape, strict=True)
        ]
        chat = find_spans(template, turns)
        parts = re.split(f"({'|'.join(words)})", chat.text)
        self._fixed, self._spans = parts[::2], chat.spans
        self._ends = list(itertools.accumulate(map(len, parts)))
        # Where a prompt opens a thought, the start of an answer depends on the answer's words.
        self.is_usable = parts[1::2] == words and all(
            span.stop is not None and chat.text.startswith(template.prompt(turns[:index]))
            for index, span in chat.spans.items()
        )

    def fit(self, turns: Sequence[Turn], text: str) -> WrittenChat | None:
        """`None` if the template did more with this chat than to trim its turns."""
        for words in ([t["content"] for t in turns], [t["content"].strip() for t in turns]):
            parts = [""] * len(self._ends)
            parts[::2], parts[1::2] = self._fixed, words
            if "".join(parts) == text:
                ends = itertools.accumulate(map(len, parts))
                shifts = [end - marked for end, marked in zip(ends, self._ends, strict=True)]
                spans = {
                    i: Span(span.start + shifts[2 * i], span.end + shifts[2 * i + 1], span.stop)
                    for i, span in self._spans.items()
                }
                return WrittenChat(text, spans)
        return None
