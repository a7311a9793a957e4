"""From rows to tokens, with the positions that count in the loss."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ...data.batches import IGNORED_LABEL
from .cells import DataError, as_integers, as_text, is_blank
from .chat.spans import answers_to_learn
from .chat.tokens import Chat, ChatTokens
from .chat.turns import Turn, as_turns, template_options
from .formats import FOR_TEMPLATES, FOR_TOKENS, where_is
from .plain_text import PlainText

READ_COLUMNS = (
    *("text", "prompt", "completion", "messages", "instruction", "output", "input_ids"),
    *FOR_TEMPLATES,
    *FOR_TOKENS,
)
"""All the columns on which a row's tokens depend."""
_ALPACA_HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}


class _Tokens(NamedTuple):
    """The three items of an `Example`."""

    input_ids: list[int]
    """The tokens that the model reads."""
    labels: list[int]
    """As long as `input_ids`: the same token, or -100 where it does not count."""
    pack: bool = False
    """Let it run on through further sequences, in place of cutting it at `max_length`."""


class Example(_Tokens):
    """What the `tokenize` stage makes of one row: the tuple `(input_ids, labels, pack)`."""

    fields: Mapping[str, Any] = MappingProxyType({})
    """The values of the trainer's `carried_columns`, which go into the batch beside the tokens."""

    def with_fields(self, fields: Mapping[str, Any]) -> "Example":
        """The same tokens, with `fields` added to those that it has."""
        example = Example(*self)
        example.fields = {**self.fields, **fields}
        return example


class Encoded(NamedTuple):
    """The examples of some rows, and the tokens with which their answers stop."""

    examples: list[Example]
    stops: set[int]


def is_chat(row: Mapping[str, Any]) -> bool:
    columns = ("prompt", "completion")
    return "messages" in row or any(isinstance(row.get(column), list) for column in columns)


class RowEncoder:
    """Turns rows into examples, for as long as the tokenizer stays as it is.

    `stops` are the tokens at which the model is known to stop, and `may_omit` is the key
    `template_may_omit`.
    """

    def __init__(
        self, tokenizer: Any, stops: Collection[int], may_omit: Collection[str] = ()
    ) -> None:
        self._has_template, self._vocabulary_size = bool(tokenizer.chat_template), len(tokenizer)
        known = [
            token for token in {tokenizer.eos_token_id, *stops} if token < self._vocabulary_size
        ]
        self._plain = PlainText(tokenizer, known)
        self._chats = ChatTokens(tokenizer, tokenizer.convert_ids_to_tokens(known), may_omit)

    def encode(self, rows: Sequence[Mapping[str, Any]]) -> Encoded:
        """One example a row; an empty row gives one without labels."""
        if not self._has_template:
            rows = [_alpaca_as_text(row) if "instruction" in row else row for row in rows]
        encoded = Encoded([Example([], []) for _ in rows], set())
        chats = {number: row for number, row in enumerate(rows) if is_chat(row)}
        self._encode_chats(chats, encoded)
        self._encode_plain({n: row for n, row in enumerate(rows) if n not in chats}, encoded)
        return encoded

    def _encode_chats(self, rows: Mapping[int, Mapping[str, Any]], into: Encoded) -> None:
        chats = {
            number: Chat(turns, template_options(row, where_is(row)), where_is(row))
            for number, row in rows.items()
            if answers_to_learn(turns := turns_of(row))
        }
        found = self._chats.encode(list(chats.values()))
        for number, (ids, labels, stops) in zip(chats, found, strict=True):
            into.examples[number] = Example(ids, labels)
            into.stops.update(stops)

    def _encode_plain(self, rows: Mapping[int, Mapping[str, Any]], into: Encoded) -> None:
        def column(name: str) -> list[str]:
            return [as_text(row.get(name), name, where_is(row)) for row in rows.values()]

        texts = self._plain.texts(column("text"))
        pairs = self._plain.pairs(column("prompt"), column("completion"))
        for number, text, (prompt, completion) in zip(rows, texts, pairs, strict=True):
            if completion:
                labels = [IGNORED_LABEL] * len(prompt) + completion
                into.examples[number] = Example(prompt + completion, labels)
            elif text:
                into.examples[number] = Example(text, list(text), pack=True)
            elif "input_ids" in rows[number]:
                into.examples[number] = _ready(rows[number], self._vocabulary_size)
            into.stops.update((completion or text)[-1:])


def turns_of(row: Mapping[str, Any]) -> list[Turn]:
    def turns(column: str, role: str) -> list[Turn]:
        value = row.get(column)
        if isinstance(value, str) and not is_blank(value):
            value = [{"role": role, "content": value}]
        return as_turns(value, where_is(row))

    if "messages" in row:
        return as_turns(row["messages"], where_is(row))
    context = [turn | {"weight": 0} for turn in turns("prompt", "user")]
    return context + turns("completion", "assistant")


def _alpaca_as_text(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a model without a chat template."""
    if "output" not in row or not row.get("messages"):
        return row
    *earlier, answer = row["messages"]
    prompt = "".join(f"{_ALPACA_HEADINGS[t['role']]}{t['content']}\n\n" for t in earlier)
    return {"prompt": prompt + _ALPACA_HEADINGS["assistant"], "completion": answer["content"]}


def _ready(row: Mapping[str, Any], vocabulary_size: int) -> Example:
    where = where_is(row)
    ids = as_integers(row["input_ids"], "input_ids", where)

    def beside(column: str) -> list[int]:
        values = as_integers(row.get(column), column, where)
        if values and len(values) != len(ids):
            raise DataError(f"{where}: `{column}` must be as long as `input_ids`.")
        return values

    labels = beside("labels") or list(ids)
    for token in [*ids, *(label for label in labels if label != IGNORED_LABEL)]:
        if not 0 <= token < vocabulary_size:
            raise DataError(
                f"{where}: there is no token {token} among the tokenizer's {vocabulary_size:,}. "
                "Tokenise the data with this model's tokenizer."
            )
    for mask in map(beside, ("completion_mask", "assistant_masks")):
        for position in (position for position, counts in enumerate(mask) if not counts):
            labels[position] = IGNORED_LABEL
    kept = [i for i, is_real in enumerate(beside("attention_mask") or [1] * len(ids)) if is_real]
    return Example([ids[i] for i in kept], [labels[i] for i in kept])
