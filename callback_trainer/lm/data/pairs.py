"""From rows with a chosen and a rejected answer to batches of pairs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from ...data.batches import IGNORED_LABEL
from .cells import DataError
from .formats import Forms, Row, where_is
from .token_file import TokenFile
from .token_store import TokenStore
from .tokenize import Example

FORMS: Forms = (("prompt", "chosen", "rejected"), ("chosen", "rejected"))
Pair = tuple[dict[str, Tensor], dict[str, Tensor]]


def as_completions(row: Mapping[str, Any]) -> list[Row]:
    """The two answers, each as a row of `prompt` and `completion`."""
    prompt, answers = row.get("prompt") or "", [row["chosen"], row["rejected"]]
    if all(answers) and isinstance(answers[0], list) != isinstance(answers[1], list):
        raise DataError(f"{where_is(row)}: give `chosen` and `rejected` both as text or as turns.")
    if all(answers) and isinstance(answers[0], list) and answers[0][0]["role"] != "assistant":
        # Each is a whole chat, so a `prompt` beside them only repeats its start.
        shared = 0
        while shared < min(map(len, answers)) - 1 and answers[0][shared] == answers[1][shared]:
            shared += 1
        if not shared:
            raise DataError(
                f"{where_is(row)}: `chosen` and `rejected` must answer the same prompt, but their "
                "first messages differ."
            )
        prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
    options = {key: row[key] for key in ("tools", "chat_template_kwargs") if key in row}
    rows = [Row(options, prompt=prompt, completion=answer) for answer in answers]
    for made in rows:
        made.where = where_is(row)
    return rows


class Pairs(Dataset[Pair]):
    """`examples` alternate between chosen and rejected. A pair is kept or dropped whole."""

    unit = "pairs"

    def __init__(
        self, examples: Iterable[Example], max_length: int, store: TokenStore | None = None
    ) -> None:
        self.counts: Counter[str] = Counter()
        """As `TokenFile.counts`, of pairs."""
        self.max_length = max_length
        self._sequences = TokenFile(self._usable(iter(examples)), max_length, store)
        self.fingerprint = self._sequences.fingerprint
        self.counts["tokens"] = self._sequences.counts["tokens"]
        self.counts["longest"] = self._sequences.counts["longest"]

    def _usable(self, examples: Iterator[Example]) -> Iterator[Example]:
        for pair in zip(examples, examples, strict=True):
            self.counts["rows"] += 1
            labels = [list(example[1]) for example in pair]
            if not all(map(_has_label, labels)):
                self.counts["empty"] += 1
            elif not all(_has_label(side[: self.max_length]) for side in labels):
                self.counts["no room"] += 1
            else:
                self.counts["truncated"] += max(map(len, labels)) > self.max_length
                yield from (Example(example[0], example[1]) for example in pair)

    def __len__(self) -> int:
        return len(self._sequences) // 2

    def __getitem__(self, index: int) -> Pair:
        index = range(len(self))[index]
        return self._sequences[2 * index], self._sequences[2 * index + 1]


def _has_label(labels: list[int]) -> bool:
    return any(label != IGNORED_LABEL for label in labels[1:])


def pad_pairs(pairs: Sequence[Pair], pad: Callable[..., dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each tensor has the shape (pairs, 2, length), with the chosen answer first."""
    batch = pad([side for pair in pairs for side in pair])
    return {key: tensor.unflatten(0, (-1, 2)) for key, tensor in batch.items()}
