"""`LMTrainer`: a tokenizer, rows and a pretrained model, to which a task adds its loss."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from ..config.errors import ConfigError
from ..core.wrapper import callback_wrapper
from ..data.batches import IGNORED_LABEL
from ..randomness import preserved_randomness
from ..training.trainer import Trainer
from .adapters import MergeLoadedAdapters, with_adapters_of
from .checks import SettingChecks
from .config import LMConfig
from .data.corpus import Corpus, in_chunks
from .data.formats import FORMS, Forms
from .data.packing import PackedRows
from .data.sources import first_columns
from .data.stored_run import StoredData, settle_from_stored_run
from .data.token_file import TokenFile, pad_batch
from .data.token_store import TokenStore
from .data.tokenize import Encoded, Example, is_chat
from .data.tokenizer import extend_tokenizer, load_tokenizer, longest_sequence, stop_also_at
from .loss.log_probs import Scorer
from .model import (
    hub_options,
    load_model,
    padding_token,
    predicts_tokens,
    prepare_model,
    share_padding,
    transformers,
)
from .probes import Probe
from .runner import ModelRunner
from .sampling.completion import Completion
from .sampling.sampler import Sampler
from .token_metrics import TokenMetrics


class _ProbeAtStart:
    """Has the model measured before its first batch, on all processes together."""

    def post_init_callback(self, trainer: "LMTrainer") -> None:
        # A pass gathers weights, and a sharded model that is only exported never needs one.
        if not trainer.model_is_sharded:
            self._prepare(trainer)

    def pre_train_callback(self, trainer: "LMTrainer") -> None:
        self._prepare(trainer)

    def pre_evaluate_callback(self, trainer: "LMTrainer") -> None:
        self._prepare(trainer)

    def pre_predict_callback(self, trainer: "LMTrainer") -> None:
        self._prepare(trainer)

    def _prepare(self, trainer: "LMTrainer") -> None:
        trainer._runner.prepare(trainer.unwrapped_model, trainer.keeps_dropout)


class LMTrainer(Trainer):
    """The base of every language task. It has no loss: a subclass writes `loss`."""

    config: LMConfig
    callbacks = [TokenMetrics, SettingChecks, StoredData, MergeLoadedAdapters, _ProbeAtStart]
    model_class: ClassVar[str] = "AutoModelForCausalLM"
    """The class of transformers that loads the model, which chooses its head."""
    head_options: ClassVar[Mapping[str, Any]] = {}
    """What the task needs of the model's config, such as `num_labels`."""
    keeps_dropout: ClassVar[bool] = True
    """If false, the model's own dropout and other noise are turned off."""
    row_forms: ClassVar[Forms] = FORMS
    """The sets of columns that make a row."""
    carried_columns: ClassVar[tuple[str, ...]] = ()
    """Columns that go into the batch beside the tokens: numbers as a tensor, others as a list."""
    loss_is_per_token: ClassVar[bool] = False
    """Whether perplexity means anything for this class's loss."""
    uses_chat = False
    """Whether any row was a chat."""

    __new_token_ids = range(0)
    __loaded_tokens = sys.maxsize
    __corpus: Corpus | None = None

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
        """An `Example` for each row. It gets many at a time, which tokenizers do faster."""
        if self.tokenizer.chat_template and any(map(is_chat, rows)):
            self.uses_chat = True
        corpus = self.__prepared()
        examples = corpus.accept(rows, self._encode(corpus, rows))
        if not self.carried_columns:
            return examples
        return [
            example.with_fields({column: row.get(column) for column in self.carried_columns})
            for row, example in zip(rows, examples, strict=True)
        ]

    def _encode(self, corpus: Corpus, rows: Sequence[Mapping[str, Any]]) -> Encoded:
        return corpus.encode(self.tokenizer, rows)

    def _forms(self) -> Forms:
        """The forms that this run's rows may have."""
        return self.row_forms

    def create_data(self, split: str) -> Any:
        made = self.__prepared().datasets
        return made[split] if split in made else super().create_data(split)

    def create_dataloader(self, dataset: Any, split: str) -> DataLoader[Any]:
        corpus = self.__prepared()
        if not corpus.has_made(dataset) and self.__holds_rows(dataset):
            dataset = corpus.from_rows(dataset, split)
        loader = super().create_dataloader(dataset, split)
        if loader is not dataset and loader.collate_fn is default_collate:
            loader.collate_fn = self.create_collator()
        return loader

    def create_collator(self) -> Callable[[Any], dict[str, Any]]:
        """The function that pads a list of examples into a batch. Workers get a pickle of it."""
        padding = padding_token(self.tokenizer)
        return functools.partial(pad_batch, padding=padding, fields=self.carried_columns)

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
        if self.carried_columns and (self.config.packing or self.config.join_texts):
            raise ConfigError(
                f"{type(self).__name__} has a `{self.carried_columns[0]}` for each row, so rows "
                "cannot share a sequence. Remove packing and join_texts."
            )
        settle_from_stored_run(self.config, self.run_folder, self.row_forms)
        self.tokenizer = self.create_tokenizer()
        if getattr(self.tokenizer, "eos_token_id", None) is None:
            raise ConfigError(
                "The tokenizer has no end-of-text token. Set one in post-create-tokenizer."
            )
        corpus = self.__corpus = Corpus(
            self.config,
            self._forms(),
            self.carried_columns,
            self.tokenizer,
            self.run_folder,
            self.process_data,
            self.report,
        )
        given = {"train": super().create_data("train"), "eval": super().create_data("eval")}
        corpus.make_datasets(given, {split: self.__holds_rows(given[split]) for split in given})
        return corpus

    def __holds_rows(self, data: Any) -> bool:
        """As opposed to examples that are ready, or that a `collate_fn` is to make sense of."""
        if not first_columns(data):
            return False
        return super().create_dataloader(data, "eval").collate_fn is default_collate

    # The models

    def create_model(self) -> Any:
        corpus = self.__prepared()  # first, so that a bad row does not wait for the model to load
        config = self.config
        model: Any = super().create_model()
        if is_named := model is None:
            model = self.__load(config, self._auto_class(), self.head_options)
        elif config.dtype != "float32" or config.model_options.keys() - hub_options(config):
            raise ConfigError("dtype and model_options are for loading, but a model was passed in.")
        for key, value in self.head_options.items():
            if (found := getattr(model.config, key, None)) != value:
                raise ConfigError(
                    f"{type(self).__name__} needs a model with {key}={value}, not {found}. Load "
                    f"one so, with {self.model_class}."
                )
        if not predicts_tokens(model):
            share_padding(model, self.tokenizer, corpus.learnt_stops)
        known = min(self.__loaded_tokens, model.get_input_embeddings().num_embeddings)
        self.__new_token_ids = range(known, len(self.tokenizer))
        prepare_model(model, config, len(self.tokenizer))
        if is_named:
            model = with_adapters_of(config.model, model, config.model_options)
        stop_also_at(model, corpus.learnt_stops)
        return model

    def _auto_class(self) -> str:
        """The class that loads this run's model. It is asked once the datasets are made."""
        return self.model_class

    def load_frozen(
        self, name: str | None = None, model_class: str = "AutoModelForCausalLM", **options: Any
    ) -> nn.Module:
        """Load a teacher, a reward model or a reference, which is never trained or saved.

        It has the run's `dtype`, and is placed or sharded like `model`. `options` go to
        `from_pretrained`. Without a `name`, it is the model that the config names, with any added
        tokens. All processes must call this, in `post-init` or later.
        """
        if name is None:
            options = self.config.model_options | options
        changes = {"model": name or self.config.model, "model_options": options}
        config = self.config.model_copy(update=changes | {"activation_checkpointing": False})
        with preserved_randomness(self.device):
            model = self.__load(config, model_class, {})
        if name is None:
            prepare_model(model, config, len(self.tokenizer))
        model = with_adapters_of(config.model, model, options)
        self.place_frozen(model)
        # The probe has this tokenizer's tokens, which a model with a tokenizer of its own may lack.
        if model.get_input_embeddings().num_embeddings >= len(self.tokenizer):
            self._runner.prepare(model, keeps_dropout=True)
        return model  # type: ignore[no-any-return]

    def __load(self, config: LMConfig, model_class: str, head: Mapping[str, Any]) -> Any:
        warn = functools.partial(self.report, level="WARNING")
        return load_model(config, model_class, head, self.model_is_sharded, warn)

    @functools.cached_property
    def _runner(self) -> ModelRunner:
        datasets = self.__prepared().samples()
        probe = Probe.from_data(datasets, self.tokenizer, self.device, self.config.mixed_precision)
        return ModelRunner(self.config, probe, self.model_is_sharded, self.on_host)

    # What a loss is made of

    def log_probabilities(
        self,
        batch: Mapping[str, Any],
        model: nn.Module | None = None,
        *,
        per_token: bool = False,
        temperature: float = 1.0,
    ) -> Tensor:
        """For each sequence, the log-probability of its labels under `model`, or the trained one.

        With `per_token`, the result has the shape of `labels`, and is 0 where no label counts.
        The logits are divided by `temperature`, and by the lean method never held all at once.
        """
        if not temperature > 0:
            raise ConfigError(f"A temperature must be above 0, not {temperature}.")
        found = self.__scorer(model, batch).log_probabilities(batch, temperature)
        return found if per_token else found.sum(-1)

    def next_token_loss(self, batch: Mapping[str, Any]) -> Tensor:
        """The model's own loss: the mean cross-entropy of the labels, and whatever it adds to that.

        If it adds something, such as a router's loss, `cross_entropy` is recorded too.
        """
        inputs = {key: value for key, value in batch.items() if key not in self.carried_columns}
        scorer = self._runner.scorer(self.unwrapped_model, batch, self.model, for_own_loss=True)
        loss, cross_entropy = scorer.loss(inputs)
        if cross_entropy is not None:
            self.record("cross_entropy", cross_entropy)
        return loss

    def head_outputs(self, batch: Mapping[str, Any], model: nn.Module | None = None) -> Tensor:
        """For each sequence, the `num_labels` numbers that a classifier or a reward model gives."""
        return self._runner.head_outputs(self.model if model is None else model, batch)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        seeds: Sequence[object] | None = None,
        **options: Any,
    ) -> list[list[Completion]]:
        """For each prompt, a list of the model's answers. `options` are `Sampler.generate`'s.

        By default a prompt's seed is made of the run's seed, `global_step` and its tokens.
        """
        if seeds is None:
            run = self.run_seed, self.global_step
            seeds = [(*run, *map(int, prompt)) for prompt in prompts]
        return self.sampler.generate(prompts, max_new_tokens, seeds=seeds, **options)

    @functools.cached_property
    def sampler(self) -> Sampler:
        """What `generate` samples with."""
        precision = self.config.mixed_precision
        return Sampler(self.unwrapped_model, self.tokenizer, self.device, precision)

    def count_labels(self, batch: Mapping[str, Any]) -> int:
        """How many of the batch's labels count. It is the `batch_weight` of a mean over tokens."""
        return int((self.on_host(batch["labels"])[..., 1:] != IGNORED_LABEL).sum())

    @property
    def scores_in_one_pass(self) -> bool:
        """Whether `log_probabilities` and `next_token_loss` call a sharded `model` just once."""
        return self._runner.takes_one_pass(self.unwrapped_model)

    def __scorer(self, model: nn.Module | None, batch: Mapping[str, Any]) -> Scorer:
        if model is None or model is self.model:
            return self._runner.scorer(self.unwrapped_model, batch, compiled=self.model)
        return self._runner.scorer(model, batch)

    def loss(self, batch: Any) -> Tensor:
        raise ConfigError(
            f"{type(self).__name__} has no loss. Write loss(batch), or use CausalLMTrainer."
        )
