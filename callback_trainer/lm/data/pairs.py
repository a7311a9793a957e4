"""From rows with a chosen and a rejected answer to batches of pairs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from ...data.batches import IGNORED_LABEL
from .cells import DataError
from .formats import Forms, Row, where_is
from .token_file import TokenFile
from .token_store import TokenStore
from .tokenize import Example

FORMS: Forms = (("prompt", "chosen", "rejected"), ("chosen", "rejected"))
Pair = tuple[Mapping[str, Any], Mapping[str, Any]]


def as_completions(row: Mapping[str, Any], carried: Sequence[str] = ()) -> list[Row]:
    """The two answers, each as a row of `prompt`, `completion` and the `carried` columns."""
    prompt, answers = row.get("prompt") or "", [row["chosen"], row["rejected"]]
    if all(answers) and isinstance(answers[0], list) != isinstance(answers[1], list):
        raise DataError(f"{where_is(row)}: give `chosen` and `rejected` both as text or as turns.")
    if all(answers) and isinstance(answers[0], list) and answers[0][0]["role"] != "assistant":
        # Each is a whole chat, and the turns that they share are the prompt.
        shared = 0
        while shared < min(map(len, answers)) - 1 and answers[0][shared] == answers[1][shared]:
            shared += 1
        if not shared:
            raise DataError(
                f"{where_is(row)}: `chosen` and `rejected` must answer the same prompt, but their "
                "first messages differ."
            )
        prompt = _with_prompt(prompt, answers[0][:shared], where_is(row))
        answers = [answer[shared:] for answer in answers]
    options = {key: row[key] for key in ("tools", "chat_template_kwargs", *carried) if key in row}
    rows = [Row(options, prompt=prompt, completion=answer) for answer in answers]
    for made in rows:
        made.where = where_is(row)
    return rows


def _with_prompt(prompt: Any, shared: list[Any], where: str) -> list[Any]:
    """The turns that two whole chats share, after those of `prompt` that they do not repeat."""
    turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    said = [turn["content"] for turn in shared]
    missing = [turn for turn in turns if not any(turn["content"].strip() in text for text in said)]
    if missing and (
        missing != turns[: len(missing)] or shared[0]["role"] in (missing[-1]["role"], "system")
    ):
        raise DataError(
            f"{where}: `chosen` and `rejected` are whole chats that lack the `prompt`, and it "
            "cannot come before them. Put it into both chats, or remove it."
        )
    return missing + shared


class Pairs(Dataset[Pair]):
    """A dataset of pairs, from `examples` that alternate between chosen and rejected.

    A pair is kept or dropped whole. With `keeps_all`, one that cannot be scored is an error.
    """

    unit = "pairs"

    def __init__(
        self, examples: Iterable[Example], max_length: int, store: TokenStore, keeps_all: bool
    ) -> None:
        self.counts: Counter[str] = Counter()
        """As `TokenFile.counts`, of pairs, and of those whose answers are `alike`."""
        self.max_length, self._keeps_all = max_length, keeps_all
        self._sequences = TokenFile(self._usable(iter(examples)), max_length, store)
        self.fingerprint = self._sequences.fingerprint
        self.counts["longest"] = self._sequences.counts["longest"]
        self.counts["tokens"] = self._sequences.counts["tokens"]

    def fingerprint_of_first(self, count: int) -> str:
        return self._sequences.fingerprint_of_first(2 * count)

    def _usable(self, examples: Iterator[Example]) -> Iterator[Example]:
        for pair in zip(examples, examples, strict=True):
            self.counts["rows"] += 1
            fault = self._fault(*pair)
            if self._keeps_all and fault in ("empty", "no room"):
                cause = "an answer is empty" if fault == "empty" else "its prompt fills max_length"
                raise DataError(
                    f"Row {self.counts['rows']} cannot be scored, since {cause}. The predictions "
                    "would not line up with the rows, so change it or leave it out."
                )
            if fault and not self._keeps_all:
                self.counts[fault] += 1
            else:
                self.counts["truncated"] += max(len(side[0]) for side in pair) > self.max_length
                for side in pair:  # without `pack`, so that it stays one sequence
                    yield Example(side[0], side[1]).with_fields(getattr(side, "fields", {}))

    def _fault(self, chosen: Example, rejected: Example) -> str | None:
        limit = self.max_length
        if not (_has_label(chosen[1]) and _has_label(rejected[1])):
            return "empty"
        if not (_has_label(chosen[1][:limit]) and _has_label(rejected[1][:limit])):
            return "no room"
        return "alike" if list(chosen[0][:limit]) == list(rejected[0][:limit]) else None

    def __len__(self) -> int:
        return len(self._sequences) // 2

    def __getitem__(self, index: int) -> Pair:
        index = range(len(self))[index]
        return self._sequences[2 * index], self._sequences[2 * index + 1]


def _has_label(labels: list[int]) -> bool:
    return any(label != IGNORED_LABEL for label in labels[1:])


def pad_pairs(pairs: Sequence[Pair], pad: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    """A batch of pairs of examples, by a trainer's collator `pad`.

    Tokens have the shape (pairs, 2, length). A field has one value a pair, that of its first.
    """
    batch = pad([side for pair in pairs for side in pair])
    shape = batch["input_ids"].shape
    return {
        key: value.unflatten(0, (-1, 2)) if getattr(value, "shape", None) == shape else value[::2]
        for key, value in batch.items()
    }
