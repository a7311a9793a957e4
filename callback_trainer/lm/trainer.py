"""The `causal-lm` trainer."""

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..config.errors import ConfigError
from ..core.wrapper import callback_wrapper
from ..data.batches import IGNORED_LABEL
from ..training.trainer import Trainer
from .checks import SettingChecks
from .config import CausalLMConfig
from .data.corpus import Corpus, in_chunks
from .data.formats import FORMS, Forms, forms_among
from .data.packing import PackedRows
from .data.sources import first_columns
from .data.stored_run import StoredData, settle_from_stored_run
from .data.token_file import TokenFile, pad_batch
from .data.token_store import TokenStore
from .data.tokenize import Example, is_chat
from .data.tokenizer import extend_tokenizer, load_tokenizer, longest_sequence, stop_also_at
from .loss.layout import HostBatch, is_packed, is_padded
from .loss.log_probs import LeanLoss, full_log_probabilities
from .model import hub_options, load_model, prepare_model, transformers
from .token_metrics import TokenMetrics


class CausalLMTrainer(Trainer):
    """Fine-tunes a Hugging Face language model on text, completions or chats."""

    name = "causal-lm"
    config: CausalLMConfig
    callbacks = [TokenMetrics, SettingChecks, StoredData]
    row_forms: ClassVar[Forms] = FORMS
    """The sets of columns that make a row."""
    loss_is_per_token: ClassVar[bool] = True
    """Whether perplexity means anything for this class's loss."""
    uses_chat = False
    """Whether any row was a chat."""

    __new_token_ids = range(0)
    __loaded_tokens = sys.maxsize
    __corpus: Corpus | None = None
    __lean: LeanLoss | None = None

    # From rows to batches

    @callback_wrapper
    def create_tokenizer(self) -> Any:
        """The model's tokenizer, with `chat_template` and `added_tokens`."""
        tokenizer = load_tokenizer(self.config)
        self.__loaded_tokens = len(tokenizer)
        extend_tokenizer(tokenizer, self.config)
        return tokenizer

    @callback_wrapper
    def process_data(self, rows: Iterable[Mapping[str, Any]], split: str) -> Any:
        """Turn a stream of rows into a dataset."""
        config, corpus = self.config, self.__prepared()
        examples = (example for chunk in in_chunks(rows) for example in self.tokenize(chunk))
        dataset = TokenFile(
            examples, self.max_length, corpus.store, config.join_texts, corpus.packing_length
        )
        return PackedRows(dataset) if config.packing else dataset

    @callback_wrapper
    def tokenize(self, rows: list[Mapping[str, Any]]) -> list[Example]:
        """Some rows at a time, which tokenizers do faster than one."""
        if self.tokenizer.chat_template and any(map(is_chat, rows)):
            self.uses_chat = True
        return self.__prepared().encode(self.tokenizer, rows)

    def create_data(self, split: str) -> Any:
        made = self.__prepared().datasets
        return made[split] if split in made else super().create_data(split)

    def create_dataloader(self, dataset: Any, split: str) -> DataLoader[Any]:
        corpus = self.__prepared()
        is_made = any(dataset is made for made in corpus.datasets.values())
        if not is_made and self.__holds_rows(dataset, tokenised_too=False):
            dataset = corpus.from_rows(dataset, split)
        loader = super().create_dataloader(dataset, split)
        if loader is not dataset and loader.collate_fn is default_collate:
            padding = self.tokenizer.pad_token_id
            loader.collate_fn = functools.partial(
                pad_batch, padding=self.tokenizer.eos_token_id if padding is None else padding
            )
        return loader

    @functools.cached_property
    def max_length(self) -> int:
        """`config.max_length`, or its default for this model."""
        return longest_sequence(self.config)

    @property
    def token_store(self) -> TokenStore:
        """Where the run keeps the tokens of its datasets."""
        return self.__prepared().store

    @property
    def new_token_ids(self) -> range:
        """The tokens that were added to the model's tokenizer."""
        return self.__new_token_ids

    def __prepared(self) -> Corpus:
        """The tokenizer and the datasets are made by whichever stage needs them first."""
        if self.__corpus is not None:
            return self.__corpus
        if not (sys.stderr.isatty() and self.config.progress and self.rank == 0):
            transformers().utils.logging.disable_progress_bar()
        settle_from_stored_run(self.config, self.run_folder)
        self.tokenizer = self.create_tokenizer()
        if getattr(self.tokenizer, "eos_token_id", None) is None:
            raise ConfigError(
                "The tokenizer has no end-of-text token. Set one in post-create-tokenizer."
            )
        config = self.config
        corpus = self.__corpus = Corpus(
            config, self.row_forms, self.tokenizer, self.run_folder, self.process_data, self.report
        )
        given = {"train": super().create_data("train"), "eval": super().create_data("eval")}
        # Beside a train_file, examples with `input_ids` have always been taken as they are.
        tokenised_too = config.train_file is None
        corpus.make_datasets(
            given, {split: self.__holds_rows(data, tokenised_too) for split, data in given.items()}
        )
        return corpus

    def __holds_rows(self, data: Any, tokenised_too: bool) -> bool:
        """As opposed to examples that are ready, or that a `collate_fn` is to make sense of."""
        columns = first_columns(data)
        if not columns or ("input_ids" in columns and not tokenised_too):
            return False
        has_collator = super().create_dataloader(data, "eval").collate_fn is not default_collate
        return not has_collator and (tokenised_too or bool(forms_among(columns, self.row_forms)))

    # The model and its loss

    def create_model(self) -> Any:
        corpus = self.__prepared()  # first, so that a bad row does not wait for the model to load
        config = self.config
        model: Any = super().create_model()
        if model is None:
            model = load_model(config, self.model_is_sharded, lambda m: self.report(m, "WARNING"))
        elif config.dtype != "float32" or config.model_options.keys() - hub_options(config):
            raise ConfigError("dtype and model_options are for loading, but a model was passed in.")
        known = min(self.__loaded_tokens, model.get_input_embeddings().num_embeddings)
        self.__new_token_ids = range(known, len(self.tokenizer))
        prepare_model(model, config, len(self.tokenizer))
        stop_also_at(model, corpus.learnt_stops)
        return model

    def batch_weight(self, batch: Any) -> float | Tensor:
        return int((self.on_host(batch["labels"])[:, 1:] != IGNORED_LABEL).sum())

    def loss(self, batch: Any) -> Tensor:
        packed, lean, loss = is_packed(batch, self.on_host), self.__lean_loss(), None
        if self.__is_lean and (packed or is_padded(batch, self.on_host)):
            loss = lean.mean(HostBatch(batch, self.on_host))
        if loss is not None:
            return loss
        if packed:
            return lean.unpacked_mean(self.model, HostBatch(batch, self.on_host))
        return self.model(**batch, use_cache=False).loss  # type: ignore[no-any-return]

    def model_calls_per_batch(self) -> int | None:
        return 1 if self.__is_lean and self.__lean_loss().takes_one_pass else None

    def log_probabilities(self, batch: Mapping[str, Tensor]) -> Tensor:
        """For each sequence of a padded batch, the log-probability of its labels."""
        losses = None
        if self.__is_lean and is_padded(batch, self.on_host):
            losses = self.__lean_loss().per_sequence(HostBatch(batch, self.on_host))
        found = full_log_probabilities(self.model, batch) if losses is None else -losses
        return found.view(batch["labels"].shape[:-1])

    @property
    def __is_lean(self) -> bool:
        return self.config.lean_loss and not self.config.compile

    def __lean_loss(self) -> LeanLoss:
        if self.__lean is None or self.__lean.model is not self.unwrapped_model:
            self.__lean = LeanLoss(
                self.unwrapped_model,
                self.device,
                self.model_is_sharded,
                self.config.activation_checkpointing,
            )
        return self.__lean
