"""From chats to their tokens and labels."""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ....data.batches import IGNORED_LABEL
from ..cells import DataError
from .omissions import refuse_omissions
from .outline import Outline, Shape, shape_of
from .spans import Unsure, WrittenChat, find_spans
from .template import IMAGE_SPELLINGS, SPELLINGS, Template, TurnEnding
from .turns import Turn


class Chat(NamedTuple):
    """A row's turns, what else it passes to the template, and its file and line."""

    turns: list[Turn]
    options: dict[str, Any]
    where: str
    has_images: bool = False


Labelled = tuple[list[int], list[int], set[int]]
"""A chat's tokens, its labels, and the tokens with which its answers stop."""


class ChatTokens:
    """Tokenises chats. `stops` are the tokens at which the model is known to stop."""

    def __init__(self, tokenizer: Any, stops: Collection[str], may_omit: Collection[str]) -> None:
        self._tokenizer, self._stops, self._may_omit = tokenizer, stops, may_omit
        self._endings: dict[Any, TurnEnding] = {}
        self._outlines: dict[tuple[Shape, str], Outline | None] = {}

    def encode(self, chats: Sequence[Chat]) -> list[Labelled]:
        return self.label(self.write(chats), chats[0].where) if chats else []

    def write(self, chats: Sequence[Chat]) -> list[WrittenChat]:
        if not self._tokenizer.chat_template:
            raise DataError(
                f"{chats[0].where}: chats need a chat template, and this tokenizer has none. Use "
                "an instruct model, set `chat_template`, or give the prompt and its answer as text."
            )
        # This tokenizer's own tokens for a chat can differ from those of its text.
        is_guarded = getattr(self._tokenizer, "sanitize_control_tokens", False)
        quick = {} if is_guarded else self._write_by_outline(chats)
        return [quick.get(n) or self._write(chat, is_guarded) for n, chat in enumerate(chats)]

    def label(self, written: Sequence[WrittenChat], where: str) -> list[Labelled]:
        # One call for all, which the tokenizer spreads over the machine's cores.
        encodings = self._tokenize([chat.text for chat in written]).encodings
        if not encodings:
            raise DataError(
                f"{where}: chats need a tokenizer that can tell where each token stands, "
                "and this one cannot. Write the rows out as `prompt` and `completion`."
            )
        return list(map(self._labelled, written, encodings))

    def _tokenize(self, texts: Any) -> Any:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(texts, return_token_type_ids=False, **options)

    def _templates(self, options: dict[str, Any], has_images: bool = False) -> Iterator[Template]:
        for spelling in IMAGE_SPELLINGS if has_images else SPELLINGS:
            yield Template(self._tokenizer, self._stops, options, spelling, self._endings)

    def _write_by_outline(self, chats: Sequence[Chat]) -> dict[int, WrittenChat | None]:
        """By their numbers. A chat that fails here is left to `_write`, which can say why."""
        groups = defaultdict(list)
        for number, chat in enumerate(chats):
            is_plain = "tools" not in chat.options and not chat.has_images
            if is_plain and (shape := shape_of(chat.turns)):
                groups[shape, repr(chat.options)].append(number)
        written = {}
        for key, numbers in groups.items():
            if key not in self._outlines:
                self._outlines[key] = self._outline(key[0], chats[numbers[0]].options)
            if outline := self._outlines[key]:
                with contextlib.suppress(Exception):  # templates raise whatever they like
                    texts = outline.template.render_all([chats[n].turns for n in numbers])
                    for number, text in zip(numbers, texts, strict=True):
                        written[number] = outline.fit(chats[number].turns, text)
        return written

    def _outline(self, shape: Shape, options: dict[str, Any]) -> Outline | None:
        for template in self._templates(options):
            with contextlib.suppress(Exception):  # the template wants another spelling
                outline = Outline(template, shape)
                return outline if outline.is_usable else None
        return None

    def _write(self, chat: Chat, is_guarded: bool) -> WrittenChat:
        failures = []
        for template in self._templates(chat.options, chat.has_images):
            try:
                written = find_spans(template, chat.turns)
                if is_guarded and template.tokens(chat.turns) != self._ids(written.text):
                    raise Unsure("a message holds a control token, which would be taken apart")
                refuse_omissions(template, chat.turns, written, self._may_omit, chat.where)
                return written
            except DataError:
                raise
            except Exception as error:  # templates raise whatever they like
                failures.append(error)
        problem = "does not suit" if isinstance(failures[0], Unsure) else "refuses"
        raise DataError(
            f"{chat.where}: the chat template {problem} this row: {str(failures[0]).rstrip('.')}. "
            "Set `chat_template` to another, or write the row out as `prompt` and `completion`."
        ) from failures[0]

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenize(text)["input_ids"])

    def _labelled(self, chat: WrittenChat, encoding: Any) -> Labelled:
        ids, text, stops = encoding.ids, chat.text, set()
        labels, positions = [IGNORED_LABEL] * len(ids), range(len(ids))
        characters = encoding.token_to_chars
        for span in chat.spans.values():
            first = bisect.bisect_right(positions, span.start, key=lambda at: characters(at)[1])
            last = bisect.bisect_left(positions, span.end, key=lambda at: characters(at)[0])
            if first < last and _swallows_space(text, span.start, *characters(first)):
                first += 1
            labels[first:last] = ids[first:last]
            if span.stop is not None:
                stops.add(self._tokenizer.convert_tokens_to_ids(span.stop))
            elif not text[span.end :].strip():  # the template gives the model no way to stop
                ids[last:] = labels[last:] = [self._tokenizer.eos_token_id]
                stops.add(self._tokenizer.eos_token_id)
        return ids, labels, stops


def _swallows_space(text: str, boundary: int, start: int, end: int) -> bool:
    """Whether a token of the prompt reaches over `boundary`, but only into white space."""
    return bool(text[start:boundary].strip()) and not text[boundary:end].strip()
