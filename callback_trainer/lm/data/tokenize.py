"""From rows to tokens, with the positions that count in the loss."""

import bisect
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...data.batches import IGNORED_LABEL
from .cells import DataError, is_blank
from .chat.spans import Span, Unsure, answers_to_learn, find_spans
from .chat.template import SPELLINGS, Ending, Template
from .chat.turns import Turn, as_turns, template_options
from .formats import as_integers, where_is
from .plain_text import PlainText

_REASONING = ("reasoning_content", "thinking", "reasoning")
_ALPACA_HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}


class Example(NamedTuple):
    """What the `tokenize` stage makes of one row."""

    input_ids: list[int]
    """The tokens that the model reads."""
    labels: list[int]
    """As long as `input_ids`: the same token, or -100 where it does not count."""
    pack: bool = False
    """Join it to its neighbours in full sequences, in place of cutting it at `max_length`."""


@dataclass
class Findings:
    """What encoding found out about some rows."""

    stops: set[int] = field(default_factory=set)
    """The tokens with which their answers stop."""
    left_out: Counter[str] = field(default_factory=Counter)
    """For each part of a row that the chat template does not write, how many rows have it."""

    def add(self, other: "Findings") -> None:
        self.stops |= other.stops
        self.left_out += other.left_out


def is_chat(row: Mapping[str, Any]) -> bool:
    columns = ("prompt", "completion")
    return "messages" in row or any(isinstance(row.get(column), list) for column in columns)


class Encoder:
    """Encodes one list of rows. `stops` are the tokens at which the model is known to stop."""

    def __init__(self, tokenizer: Any, stops: Collection[int]) -> None:
        self._tokenizer = tokenizer
        known = [token for token in {tokenizer.eos_token_id, *stops} if token < len(tokenizer)]
        self._stop_texts = tokenizer.convert_ids_to_tokens(known)
        self._plain = PlainText(tokenizer, known)
        self._endings: dict[Any, Ending] = {}
        self.findings = Findings()

    def encode(self, rows: Sequence[Mapping[str, Any]]) -> list[Example]:
        """One example a row; an empty row gives one without labels."""
        if not self._tokenizer.chat_template:
            rows = [_alpaca_as_text(row) if "instruction" in row else row for row in rows]

        def column(name: str) -> list[str]:
            return ["" if is_chat(row) else row.get(name) or "" for row in rows]

        texts = self._plain.texts(column("text"))
        pairs = self._plain.pairs(column("prompt"), column("completion"))
        return list(map(self._example, rows, texts, pairs))

    def _example(
        self, row: Mapping[str, Any], text: list[int], pair: tuple[list[int], list[int]]
    ) -> Example:
        prompt, completion = pair
        if is_chat(row):
            return self._chat(row)
        if completion:
            self.findings.stops.add(completion[-1])
            return Example(prompt + completion, [IGNORED_LABEL] * len(prompt) + completion)
        if text:
            self.findings.stops.add(text[-1])
            return Example(text, list(text), pack=True)
        return _ready(row, len(self._tokenizer)) if "input_ids" in row else Example([], [])

    def _chat(self, row: Mapping[str, Any]) -> Example:
        where, turns = where_is(row), _turns_of(row)
        if not answers_to_learn(turns):
            return Example([], [])
        if not self._tokenizer.chat_template:
            raise DataError(
                f"{where}: chats need a chat template, and this tokenizer has none. Use an "
                "instruct model, set `chat_template`, or give `prompt` and `completion` as text."
            )
        options, failures = template_options(row, where), []
        for spelling in SPELLINGS:
            template = Template(self._tokenizer, self._stop_texts, options, spelling, self._endings)
            try:
                text, spans = find_spans(template, turns)
                self.findings.left_out.update(_left_out(template, turns, options, text))
                return self._labelled(template, turns, text, spans)
            except Exception as error:  # templates raise whatever they like
                failures.append(error)
        problem = "does not suit" if isinstance(failures[0], Unsure) else "refuses"
        raise DataError(
            f"{where}: the chat template {problem} this row: {str(failures[0]).rstrip('.')}. Set "
            "`chat_template` to another, or write the row out as `prompt` and `completion`."
        ) from failures[0]

    def _labelled(
        self, template: Template, turns: list[Turn], text: str, spans: dict[int, Span]
    ) -> Example:
        tokenizer = self._tokenizer
        encoded = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, labels = list(encoded["input_ids"]), [IGNORED_LABEL] * len(encoded["input_ids"])
        if getattr(tokenizer, "sanitize_control_tokens", False) and template.tokens(turns) != ids:
            raise Unsure("a message holds a control token, which this tokenizer would take apart")
        starts, ends = zip(*encoded["offset_mapping"], strict=True)
        for span in spans.values():
            first, last = (
                bisect.bisect_right(ends, span.start),
                bisect.bisect_left(starts, span.end),
            )
            if first < last and _swallows_space(text, starts[first], span.start, ends[first]):
                first += 1
            labels[first:last] = ids[first:last]
            if span.stop is not None:
                self.findings.stops.add(tokenizer.convert_tokens_to_ids(span.stop))
            elif not text[span.end :].strip():  # the template gives the model no way to stop
                ids[last:] = labels[last:] = [tokenizer.eos_token_id]
                self.findings.stops.add(tokenizer.eos_token_id)
        return Example(ids, labels)


def _swallows_space(text: str, start: int, boundary: int, end: int) -> bool:
    """Whether a token of the prompt reaches over `boundary`, but only into white space."""
    return bool(text[start:boundary].strip()) and not text[boundary:end].strip()


def _turns_of(row: Mapping[str, Any]) -> list[Turn]:
    def turns(column: str, role: str) -> list[Turn]:
        value = row.get(column)
        if isinstance(value, str) and not is_blank(value):
            value = [{"role": role, "content": value}]
        return as_turns(value, where_is(row))

    if "messages" in row:
        return as_turns(row["messages"], where_is(row))
    context = [turn | {"weight": 0} for turn in turns("prompt", "user")]
    return context + turns("completion", "assistant")


def _left_out(
    template: Template, turns: list[Turn], options: Mapping[str, Any], text: str
) -> list[str]:
    """The parts of a row without which the template writes the same text."""
    missing = []
    if "tools" in options and template.writes(text, turns, tools=None):
        missing.append("`tools`")
    plain = {key: value for key, value in turns[-1].items() if key not in _REASONING}
    thoughts, _, plain["content"] = plain["content"].rpartition("</think>")
    reasoning = [thoughts.replace("<think>", ""), *map(turns[-1].get, _REASONING)]
    if not all(map(is_blank, reasoning)) and template.writes(text, [*turns[:-1], plain]):
        missing.append("reasoning")
    for turn in turns:
        if turn["role"] in ("system", "developer") and turn["content"].strip() not in text:
            others = [other for other in turns if other is not turn]
            missing += ["a system message"] if template.writes(text, others) else []
    return list(dict.fromkeys(missing))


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
