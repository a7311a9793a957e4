"""`Trainer` with the constructor and the methods of transformers' class of that name."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_utils import TrainOutput, align_special_tokens

from ..config.credentials import remember
from ..config.errors import ConfigError
from ..core.stage import Guard
from ..integrations.hf_callbacks.adapter import bridge_of
from ..integrations.hf_callbacks.bridge import their_callbacks
from ..training.access import on_main
from ..training.setup import build
from ..training.state import TrainerState
from . import arguments, data, hub, overrides
from .config import ArgumentsConfig, config_from, settings_by_length, total_updates
from .evaluation import EvaluationMethods
from .files import FileMethods
from .folders import resume_setting
from .model import built_by, configure, noisy_embeddings
from .optimizers import make_optimizer, make_scheduler, refuse_overruled
from .predictions import speed_of
from .reports import EventsOutsideTraining, InputCounter, ModelFolders
from .state import HandlerView, StateView


class Trainer(EvaluationMethods, FileMethods):
    """Our trainer behind the interface of transformers' `Trainer`.

    `config` takes those of our keys that `args` has no argument for, such as `micro_batch_size`.
    """

    callbacks = [*overrides.RESULTS_OF_OVERRIDES, InputCounter, ModelFolders]

    config: ArgumentsConfig
    optimizer: Any = None  # an override of create_optimizer may ask whether there is one yet
    scheduler: Any = None
    _refused_arguments: ClassVar[frozenset[str]] = arguments.GENERATION

    def __init__(
        self,
        model: nn.Module | None = None,
        args: Any = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[[Any], dict[str, Any]] | None = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        *,
        config: ArgumentsConfig | Mapping[str, Any] | None = None,
    ) -> None:
        self.args = args = transformers.TrainingArguments("tmp_trainer") if args is None else args
        arguments.refuse_unsupported(args, self._refused_arguments)
        overrides.refuse_dead_overrides(type(self), Trainer)
        if (model is None) == (model_init is None):
            raise ConfigError("Pass either `model` or `model_init`.")
        if optimizers[0] is not None and (model_init or optimizer_cls_and_kwargs):
            raise ConfigError(
                "An optimizer in `optimizers` rules out model_init and optimizer_cls_and_kwargs. "
                "Remove one of them."
            )
        if args.eval_strategy != "no" and eval_dataset is None:
            raise ConfigError("eval_strategy needs an eval_dataset. Pass one, or set it to 'no'.")
        _set_up_process(args)
        self.model_init, self.optimizer_cls_and_kwargs = model_init, optimizer_cls_and_kwargs
        self._given_optimizer, self._given_scheduler = optimizers
        self.tokenizer, self.compute_loss_func = processing_class, compute_loss_func
        self.data_collator = data_collator or data.default_collator(processing_class)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.compute_metrics = compute_metrics  # type: ignore[method-assign, assignment]
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        super().__init__(
            config_from(args, config),
            model=model,
            train_data=train_dataset,
            eval_data=eval_dataset,
            optimizer=self._given_optimizer,
            scheduler=self._given_scheduler,
            callbacks=_all_callbacks(list(callbacks or ()), args),
        )
        self._follow_length()
        self._scheduler_as_built = self.scheduler
        self._args_as_built = arguments.as_built(args)
        if self.rank == 0:
            self.run_folder.mkdir(parents=True, exist_ok=True)

    # Training

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        """The whole run. Without an argument, it goes on from `output_dir` if it can."""
        args, self._ignore_keys_in_training = self.args, ignore_keys_for_eval
        if trial is not None:
            raise ConfigError("There is no hyperparameter search. Build a trainer for each trial.")
        wanted = resume_from_checkpoint
        if wanted is not None and self.config.resume != resume_setting(wanted, self.run_folder):
            raise ConfigError(
                f"The run began before it was given resume_from_checkpoint. Give it to "
                f"{type(self).__name__}.train() under that name, or set it in `args`."
            )
        self._prepare_training()
        start, first_step, seen = time.perf_counter(), self.global_step, self.state.samples_seen
        with noisy_embeddings(self.unwrapped_model, args.neftune_noise_alpha):
            super().train()
        seconds, bridge = time.perf_counter() - start, bridge_of(self)
        self.state.total_flos = self.get_callback(InputCounter).operations(self)
        samples, steps = self.state.samples_seen - seen, self.global_step - first_step
        bridge.summary = {
            **speed_of("train", seconds, samples, steps),
            "total_flos": self.state.total_flos,
            "train_loss": bridge.mean_loss(),
            "epoch": self.state.epoch,
        }
        return TrainOutput(self.global_step, bridge.summary["train_loss"], dict(bridge.summary))

    def _prepare_training(self) -> None:
        has_tokens = (transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin)
        if isinstance(self.tokenizer, has_tokens) and hasattr(self.model, "config"):
            align_special_tokens(self.unwrapped_model, self.tokenizer)
        # A token that may not write fails now, and not at the end.
        if self.args.push_to_hub and not self.control.is_trial:
            on_main(self, "the Hub", lambda: hub.create_repository(self.args))
        self.resume()
        self.get_callback(ModelFolders).catch_up(self)
        if self.args.eval_on_start and not self.global_step:
            self.log(self.evaluate())

    @classmethod
    def _guard(cls, stage: str) -> Guard:
        """A run reads `config.resume` as it opens, before any override or callback of `train`."""
        guard = super()._guard(stage)
        if stage != "train" or (opens_run := guard.outer) is None:
            return guard

        def outer(call: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
            argument = trainer._callback_plan.stage("train").arguments.get("resume_from_checkpoint")
            trainer._choose_start(None if argument is None else argument.read(args, kwargs))
            return opens_run(call, trainer, *args, **kwargs)

        return guard._replace(outer=outer)

    def _choose_start(self, wanted: Any) -> None:
        arguments.refuse_changes(self.args, self._args_as_built)
        if self.train_dataloader is None:
            raise ConfigError("There is nothing to train on. Pass train_dataset.")
        if self.control.is_trial:  # it has a folder of its own
            return
        wanted = self.args.resume_from_checkpoint if wanted is None else wanted
        self.config.resume = setting = resume_setting(wanted, self.run_folder)
        if isinstance(setting, Path) and self.global_step:  # or it would go on from memory
            self.load(setting)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> dict[str, Any]:
        """An evaluation after the run must not replace the run's last scores in metrics.jsonl."""
        return super().log(logs) if self.is_running or self.training else logs

    # The parts

    def create_model(self) -> nn.Module | None:
        model = built_by(self.model_init) if self.model_init else super().create_model()
        configure(model, self.args)
        return model

    def create_dataloader(self, dataset: Any, split: str) -> DataLoader[Any]:
        if isinstance(dataset, DataLoader):
            return dataset
        if split == "eval":
            return self.get_eval_dataloader(dataset)
        vars(self)["train_dataset"] = dataset  # a callback of create_data may have replaced it
        return self.get_train_dataloader()

    def get_train_dataloader(self) -> DataLoader[Any]:
        """A plain loader of all processes' batches, of which the loop gives each its share."""
        return self._loader(self.train_dataset, is_training=True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self._loader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self._loader(test_dataset)

    def _loader(self, dataset: Any, is_training: bool = False) -> DataLoader[Any]:
        columns = data.columns_of(self._base_model, self.label_names)
        return data.loader_of(dataset, self.data_collator, columns, self.args, is_training)

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        if self._given_optimizer is not None:
            optimizer = super().create_optimizer()
            refuse_overruled(self.args, optimizer)
            return optimizer
        model, args = model or self.unwrapped_model, self.args
        cls, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(
            args, model
        )
        return make_optimizer(cls, options, model, set(self.get_decay_parameter_names(model)), args)

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: nn.Module | None = None) -> Any:
        return transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)

    def get_decay_parameter_names(self, model: nn.Module) -> Any:
        """All but biases and norms."""
        return transformers.Trainer.get_decay_parameter_names(self, model)

    def create_scheduler(self) -> Any:
        if self._given_scheduler is not None:
            return self._given_scheduler
        name, ratio, steps = (
            self.config.scheduler,
            self.config.warmup_ratio,
            self.config.warmup_steps,
        )
        if self.train_dataloader is None:
            return None
        if not (total := total_updates(self.args, self.steps_per_epoch)):
            raise ConfigError("The train_dataset has no length. Set max_steps.")
        return make_scheduler(
            name, self.optimizer, steps or math.ceil(total * ratio), total, self.args
        )

    def _follow_length(self) -> None:
        for key, value in settings_by_length(self.args, self.steps_per_epoch).items():
            if getattr(self.config, key) != value:
                setattr(self.config, key, value)

    # Attributes that scripts read and assign

    @property
    def state(self) -> Any:
        return StateView(self._own_state, bridge_of(self).state)

    @state.setter
    def state(self, ours: Any) -> None:
        """The constructor assigns the state that its parts hold. Later, that is refused."""
        self._own_state: TrainerState = ours

    @property
    def global_step(self) -> int:
        return self._own_state.global_step

    @property
    def data_position(self) -> tuple[int, int]:
        return self._own_state.epoch, super().data_position[1]

    @property
    def is_in_train(self) -> bool:
        return self.is_running

    @property
    def processing_class(self) -> Any:
        return self.tokenizer

    @property
    def lr_scheduler(self) -> Any:
        return self.scheduler

    @property
    def callback_handler(self) -> HandlerView:
        return HandlerView(tuple(their_callbacks(self)))

    def __setattr__(self, name: str, value: Any) -> None:
        name = {"processing_class": "tokenizer", "lr_scheduler": "scheduler"}.get(name, name)
        super().__setattr__(name, value)
        if "_args_as_built" not in vars(self):
            return
        if name in ("eval_dataset", "data_collator"):
            self.eval_dataloader = build.loader_for(self, self.eval_dataset, "eval")
        if name in ("train_dataset", "data_collator"):
            self.train_dataloader = build.loader_for(self, self.train_dataset, "train")
        # transformers makes the schedule in train(), for the data and the optimizer of that time.
        if name in ("train_dataset", "optimizer") and not self.global_step:
            self._follow_length()
            if self.scheduler is self._scheduler_as_built:
                self.scheduler = self._scheduler_as_built = self.create_scheduler()

    def pop_callback(self, callback: Any) -> Any:
        """Remove one of transformers' callbacks, or the first of a class, and return it."""
        for each in their_callbacks(self):
            if each is callback or (isinstance(callback, type) and isinstance(each, callback)):
                self.callbacks.remove(each)
                return each
        return None

    def remove_callback(self, callback: Any) -> None:
        self.pop_callback(callback)


def _set_up_process(args: Any) -> None:
    remember({"hub_token": args.hub_token})
    transformers.logging.set_verbosity(args.get_process_log_level())
    if args.full_determinism:
        transformers.enable_full_determinism(args.seed)


def _all_callbacks(given: list[Any], args: Any) -> list[Any]:
    """transformers' come last, so that they see the results as ours have left them."""

    def is_theirs(entry: Any) -> bool:
        cls = entry if isinstance(entry, type) else type(entry)
        return issubclass(cls, transformers.TrainerCallback)

    return [
        *(entry for entry in given if not is_theirs(entry)),
        EventsOutsideTraining,
        # It does nothing, but with one such callback the adapter keeps transformers' state.
        transformers.TrainerCallback,
        *get_reporting_integration_callbacks(args.report_to),
        *filter(is_theirs, given),
        *([transformers.PrinterCallback] if args.disable_tqdm else []),
    ]
