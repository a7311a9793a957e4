"""The `causal-lm` trainer."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ...config.errors import ConfigError
from ...config.imports import import_extra
from ...core.wrapper import callback_wrapper
from ...data.batches import IGNORED_LABEL
from ...training.trainer import Trainer
from .config import CausalLMConfig
from .encoding import Example, encode_rows
from .lean_loss import is_plain, lean_loss
from .readers import read_rows
from .rows import FORMS, DataError, Forms
from .token_file import TokenFile, pad_batch
from .token_metrics import TokenMetrics

_DEFAULT_LENGTH = 1024
_CHUNK_CHARACTERS = 200_000


class CausalLMTrainer(Trainer):
    """Fine-tunes a Hugging Face language model on text, completions or chats."""

    name = "causal-lm"
    config: CausalLMConfig
    callbacks = [TokenMetrics]
    row_forms: ClassVar[Forms] = FORMS
    """The sets of columns that make a row."""
    loss_is_per_token: ClassVar[bool] = True
    """Whether perplexity means anything for this class's loss."""
    uses_chat = False

    @callback_wrapper
    def create_tokenizer(self) -> Any:
        with self._loading():
            return _transformers().AutoTokenizer.from_pretrained(self.config.model)

    @callback_wrapper
    def process_data(self, rows: Iterable[Mapping[str, Any]], split: str) -> Any:
        """Turn a stream of rows into a dataset."""
        examples = (example for chunk in _chunks(rows) for example in self.tokenize(chunk))
        dataset = TokenFile(examples, self.max_length)
        self._report_counts(dataset, split)
        return dataset

    @callback_wrapper
    def tokenize(self, rows: list[Mapping[str, Any]]) -> list[Example]:
        """Some rows at a time, which tokenizers do faster than one."""
        self.uses_chat = self.uses_chat or any("messages" in row for row in rows)
        return encode_rows(self.tokenizer, rows)

    def create_model(self) -> Any:
        self._datasets()  # first, so that a bad row does not wait for the model to load
        model: Any = super().create_model()
        if model is None:
            with self._loading():
                auto = _transformers().AutoModelForCausalLM
                model = auto.from_pretrained(self.config.model, dtype=torch.float32)
        if len(self.tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(self.tokenizer))
        if self.config.activation_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
        return model

    def create_data(self, split: str) -> Any:
        given = super().create_data(split)
        return self._datasets().get(split) if given is None else given

    def create_dataloader(self, dataset: Any, split: str) -> DataLoader[Any]:
        loader = super().create_dataloader(dataset, split)
        if loader is not dataset and loader.collate_fn is default_collate:
            padding = self.tokenizer.pad_token_id
            loader.collate_fn = functools.partial(
                pad_batch, padding=self.tokenizer.eos_token_id if padding is None else padding
            )
        return loader

    def batch_weight(self, batch: Any) -> float | Tensor:
        return int((self.on_host(batch["labels"])[:, 1:] != IGNORED_LABEL).sum())

    def loss(self, batch: Any) -> Tensor:
        config, model = self.config, self.unwrapped_model
        if config.lean_loss and not config.compile and is_plain(model, batch, self.on_host):
            kind = "sharded" if config.strategy == "fsdp" else self.device.type
            return lean_loss(model, batch["input_ids"], self.on_host(batch["labels"]), kind)
        return self.model(**batch, use_cache=False).loss  # type: ignore[no-any-return]

    @functools.cached_property
    def max_length(self) -> int:
        with self._loading():
            settings = (
                _transformers().AutoConfig.from_pretrained(self.config.model).get_text_config()
            )
        limit = getattr(settings, "max_position_embeddings", None) or math.inf
        if (self.config.max_length or 0) > limit:
            raise ConfigError(
                f"{self.config.model} takes {limit} tokens at most. Lower max_length."
            )
        return int(self.config.max_length or min(limit, _DEFAULT_LENGTH))

    def _datasets(self) -> dict[str, Any]:
        if "_processed" not in vars(self):
            self._processed: dict[str, Any] = {}
            self.tokenizer = self.create_tokenizer()
            if getattr(self.tokenizer, "eos_token_id", None) is None:
                raise ConfigError(
                    "The tokenizer has no end-of-text token. Set one in post-create-tokenizer."
                )
            self._processed["train"] = self.process_data(self._rows("train"), "train")
            if self.config.eval_file or self.config.eval_share:
                self._processed["eval"] = self.process_data(self._rows("eval"), "eval")
        return self._processed

    def _rows(self, split: str) -> Iterator[Mapping[str, Any]]:
        config, share = self.config, self.config.eval_share
        if split == "eval" and config.eval_file:
            return read_rows(config.eval_file, self.row_forms)
        # Evenly spaced, so that a sorted file is sampled from end to end.
        return (
            row
            for index, row in enumerate(read_rows(config.train_file, self.row_forms))
            if (int((index + 1) * share + 1e-9) > int(index * share + 1e-9)) == (split == "eval")
        )

    def _report_counts(self, dataset: TokenFile, split: str) -> None:
        counts = dataset.counts
        file = (split == "eval" and self.config.eval_file) or self.config.train_file
        notes = {
            "truncated": f"cut to max_length ({self.max_length})",
            "no room": "dropped because the prompt alone fills max_length",
            "empty": "dropped because there is nothing to learn from",
        }
        found = [f"{counts[key]:,} {text}" for key, text in notes.items() if counts[key]]
        summary = f"{file.name} ({split}): {counts['rows']:,} rows"
        if not len(dataset):
            remedy = (
                "Raise eval_share"
                if split == "eval" and self.config.eval_share
                else "Check the file"
            )
            raise DataError(
                f"{summary} gave no example{''.join(f'; {f}' for f in found)}. {remedy}."
            )
        self.report(
            f"{summary} gave {len(dataset):,} sequences of {counts['tokens']:,} tokens in all."
        )
        if found:
            self.report(f"{summary}, of which {', and '.join(found)}.", "WARNING")

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        if not (sys.stderr.isatty() and self.config.progress and self.rank == 0):
            _transformers().utils.logging.disable_progress_bar()
        try:
            yield
        except ConfigError:
            raise
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise ConfigError(
                f"Cannot load the model {self.config.model!r}: {cause} `model` is a name on the "
                "Hugging Face Hub, or a folder that save_pretrained wrote."
            ) from error


def _transformers() -> Any:
    return import_extra("transformers", "hf")


def _chunks(rows: Iterable[Mapping[str, Any]]) -> Iterator[list[Mapping[str, Any]]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += 200 + len(str(row))
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
