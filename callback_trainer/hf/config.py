"""transformers' `TrainingArguments` as the keys of our config."""

import math
from collections.abc import Mapping
from typing import Any

from ..config.errors import ConfigError
from ..config.schema import Rate, TrainerConfig
from .arguments import changed, plain

_ONLY_AT_THE_END = 10**9
"""An interval that is never reached. The last update is still logged, which gives `train_loss`."""
_WITHOUT_A_KEY = (
    *("optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon", "lr_scheduler_kwargs"),
    *("label_smoothing_factor", "label_names", "neftune_noise_alpha", "remove_unused_columns"),
    *("data_seed", "train_sampling_strategy", "length_column_name"),
)


class ArgumentsConfig(TrainerConfig):
    """The config that `TrainingArguments` are translated into."""

    learning_rate: Rate = 5e-5
    """The highest rate of the schedule."""
    scheduler: str = "linear"  # type: ignore[assignment]
    """One of transformers' schedules."""
    other_arguments: dict[str, Any] = {}
    """Those that bear on the result and have no key, so that a run can tell if they change."""


def config_from(args: Any, given: TrainerConfig | Mapping[str, Any] | None) -> dict[str, Any]:
    """`given` has further keys, for what no argument covers."""
    settings = _fixed_settings(args) | settings_by_length(args, None)
    if isinstance(given, TrainerConfig):
        given = {key: getattr(given, key) for key in given.model_fields_set}
    if taken := sorted(settings.keys() & (given or {}).keys()):
        raise ConfigError(f"`config` sets {taken[0]}, which comes from `args`. Set it there.")
    # A default is left unset, so that a launcher or an optimizer of the script's may overrule it.
    fields = ArgumentsConfig.model_fields
    chosen = {key: value for key, value in settings.items() if value != fields[key].default}
    return {"export_at_end": False, **chosen, **(given or {})}


def _fixed_settings(args: Any) -> dict[str, Any]:
    differing = changed(args)
    settings = {
        "output_dir": args.output_dir,
        "resume": False,  # until train(): a script that only evaluates means the model it passed
        "seed": args.seed,
        "batch_size": args.train_batch_size,
        "eval_batch_size": args.per_device_eval_batch_size,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "shuffle": args.train_sampling_strategy != "sequential",
        "drop_last": args.dataloader_drop_last,
        "num_workers": args.dataloader_num_workers,
        "learning_rate": args.learning_rate,
        "weight_decay": args.weight_decay,
        "max_grad_norm": args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
        "scheduler": plain(args.lr_scheduler_type),
        "warmup_steps": int(args.warmup_steps),
        "warmup_ratio": args.warmup_steps if args.warmup_steps < 1 else 0.0,
        "device": "cpu" if args.use_cpu else "auto",
        "mixed_precision": "fp16" if args.fp16 else "bf16" if args.bf16 else "no",
        "compile": args.torch_compile_backend if args.torch_compile else False,
        "strategy": "fsdp" if args.fsdp else "ddp",
        "timeout_minutes": args.ddp_timeout / 60,
        "progress": not args.disable_tqdm,
        "log_first_step": args.logging_first_step,
        "save_at_end": args.save_strategy != "no",
        "keep_last": args.save_total_limit if (args.save_total_limit or 0) > 0 else None,
        "other_arguments": {name: differing[name] for name in _WITHOUT_A_KEY if name in differing},
    }
    if args.auto_find_batch_size:
        settings["micro_batch_size"] = "auto"
    elif args.n_gpu > 1:  # transformers gives each GPU a part, and one GPU takes them in turn here
        settings["micro_batch_size"] = args.per_device_train_batch_size
    return settings | _best_settings(args)


def _best_settings(args: Any) -> dict[str, Any]:
    evaluates = args.eval_strategy != "no"
    needs_a_best = args.load_best_model_at_end or args.save_strategy == "best"
    if needs_a_best and not (evaluates and args.metric_for_best_model):
        raise ConfigError(
            "load_best_model_at_end and save_strategy='best' need evaluations to compare. Set "
            "eval_strategy and metric_for_best_model."
        )
    metric = args.metric_for_best_model if evaluates else None
    return {
        "metric_for_best": metric,
        "greater_is_better": args.greater_is_better if metric else None,
        "load_best_at_end": args.load_best_model_at_end,
    }


def total_updates(args: Any, steps_per_epoch: int | None) -> int | None:
    if args.max_steps > 0:
        return int(args.max_steps)
    return steps_per_epoch and math.ceil(args.num_train_epochs * steps_per_epoch)


def settings_by_length(args: Any, steps_per_epoch: int | None) -> dict[str, Any]:
    """Limits and intervals, which may be shares of an epoch or of the run."""
    total = total_updates(args, steps_per_epoch)
    by_epochs = args.max_steps <= 0
    whole_epochs = by_epochs and args.num_train_epochs == int(args.num_train_epochs)

    def interval(strategy: Any, steps: float) -> int | str | None:
        if strategy != "steps":
            return "epoch" if strategy == "epoch" else None
        if steps <= 0:
            return None
        return int(steps) if steps >= 1 else math.ceil(steps * (total or 1))

    delay_unit = {"no": 0, "steps": 1, "epoch": steps_per_epoch or 0}[plain(args.eval_strategy)]
    return {
        "epochs": math.ceil(args.num_train_epochs) if by_epochs else None,
        "max_steps": None if whole_epochs else total,
        "log_every": interval(args.logging_strategy, args.logging_steps) or _ONLY_AT_THE_END,
        "eval_every": interval(args.eval_strategy, args.eval_steps),
        "save_every": interval(args.save_strategy, args.save_steps),
        "eval_delay": math.ceil((args.eval_delay or 0) * delay_unit),
    }
