"""A model that the `reward` trainer exported, as a reward function."""

import json
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...config.errors import ConfigError
from ...export.adapters import ADAPTER_CONFIG
from ...export.source import find_file
from ..data.formats import FOR_TEMPLATES
from ..data.token_file import pad_batch
from ..data.tokenize import RowEncoder
from ..loss.hidden_states import inner_model
from ..model import padding_token, transformers
from .prompts import PromptEncoder


def names_a_model(item: Any) -> bool:
    """As opposed to an import path, which has a colon or no slash."""
    return isinstance(item, str) and (os.path.isdir(item) or ("/" in item and ":" not in item))


class RewardModel:
    """Scores each answer with its prompt, in the tokens that the model's own training gave it.

    `load` is the trainer's `load_frozen`, and `run` gives a model's outputs for a batch.
    """

    def __init__(
        self, name: str, load: Callable[..., Any], run: Callable[[Any, dict[str, Any]], Tensor]
    ) -> None:
        _refuse_other_heads(name)
        self.__name__, self._run = os.path.basename(name), run
        self._model = load(name, "AutoModelForSequenceClassification", num_labels=1)
        tokenizer = transformers().AutoTokenizer.from_pretrained(name)
        self._rows, self._prompts = RowEncoder(tokenizer, ()), PromptEncoder(tokenizer)
        self._end, self._padding = tokenizer.eos_token_id, padding_token(tokenizer)
        config = inner_model(self._model).config.get_text_config()
        if config.pad_token_id is None:
            config.pad_token_id = self._padding

    def __call__(self, prompts: list[Any], completions: list[Any], **columns: Any) -> Tensor:
        options = {key: columns[key] for key in FOR_TEMPLATES if key in columns}
        rows = [
            {"prompt": prompt, "completion": completion} | {k: v[n] for k, v in options.items()}
            for n, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
        ]
        # A blank answer makes no example, but needs a score.
        examples = [
            {"input_ids": example.input_ids or [*self._prompts.encode(row), self._end]}
            for row, example in zip(rows, self._rows.encode(rows).examples, strict=True)
        ]
        return self._run(self._model, pad_batch(examples, self._padding))[:, 0]


def _refuse_other_heads(name: str) -> None:
    """transformers would give any other model a new head, whose rewards are random."""
    file = find_file(name, ADAPTER_CONFIG, {}) or find_file(name, "config.json", {})
    if file is None:
        raise ConfigError(
            f"reward_funcs: {name} holds no model. Name an export of the `reward` trainer, or a "
            "function as in file.py:name."
        )
    config = json.loads(file.read_bytes())
    is_classifier = "SequenceClassification" in str(config.get("architectures"))
    if not (is_classifier or config.get("task_type") == "SEQ_CLS"):
        raise ConfigError(
            f"reward_funcs: {name} has no head that scores an answer. Train one with the `reward` "
            "trainer, and name its export."
        )
