"""`PairTrainer`: the base of tasks that learn from a chosen and a rejected answer."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from ..config.errors import ConfigError
from .data.corpus import in_chunks
from .data.pairs import FORMS, Pairs, as_completions, pad_pairs
from .stored_rate import KeepStoredRate
from .trainer import LMTrainer


class PairTrainer(LMTrainer):
    """An `LMTrainer` for rows with a `prompt`, a `chosen` answer and a `rejected` one.

    A batch's tokens have the shape (pairs, 2, length), with the chosen answer first. A loss is a
    mean over pairs.
    """

    callbacks = [KeepStoredRate]
    row_forms = FORMS
    keeps_dropout = False

    __is_predicting = False

    def process_data(self, rows: Iterable[Mapping[str, Any]], split: str) -> Any:
        if self.config.packing or self.config.join_texts:
            raise ConfigError("Answers are compared one by one. Remove packing and join_texts.")
        answers = (answer for row in rows for answer in as_completions(row, self.carried_columns))
        examples = (example for chunk in in_chunks(answers) for example in self.tokenize(chunk))
        return Pairs(examples, self.max_length, self.token_store, self.__is_predicting)

    def create_collator(self) -> Callable[[Any], dict[str, Any]]:
        return functools.partial(pad_pairs, pad=super().create_collator())

    def batch_weight(self, batch: Any) -> float | Tensor:
        return len(batch["input_ids"])

    def predict(self, data: Any) -> Any:
        self.__is_predicting = True
        try:
            return super().predict(data)
        finally:
            self.__is_predicting = False

    def record_margins(self, margins: Tensor) -> None:
        """Log the mean `margin`, and as `preferred` the share of the margins that are positive."""
        self.record("preferred", (margins > 0).float().mean())
        self.record("margin", margins.detach().mean())
