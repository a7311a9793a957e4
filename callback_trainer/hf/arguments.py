"""Which of transformers' `TrainingArguments` are honoured, and what to use for the others."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

import transformers

from ..config.errors import ConfigError

_BUILT_FROM = frozenset(
    # The run
    {"output_dir", "num_train_epochs", "max_steps", "seed", "full_determinism", "use_cpu"}
    | {"gradient_accumulation_steps", "auto_find_batch_size", "bf16", "fp16", "tf32"}
    | {"torch_compile", "torch_compile_backend", "fsdp", "ddp_backend", "ddp_timeout"}
    # The model and its loss
    | {"activation_checkpointing", "activation_checkpointing_kwargs", "use_cache"}
    | {"gradient_checkpointing", "gradient_checkpointing_kwargs", "generation_config"}
    | {"label_names", "label_smoothing_factor"}
    # The optimizer
    | {"optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"}
    | {"learning_rate", "weight_decay", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"}
    # The data
    | {"per_device_train_batch_size", "per_device_eval_batch_size", "remove_unused_columns"}
    | {"data_seed", "train_sampling_strategy", "length_column_name", "dataloader_drop_last"}
    | {"dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers"}
    | {"dataloader_prefetch_factor", "dataloader_multiprocessing_context"}
    # Logs, evaluations and saves
    | {"logging_strategy", "logging_steps", "logging_first_step", "disable_tqdm", "report_to"}
    | {"log_level", "log_level_replica", "eval_strategy", "eval_steps", "eval_delay"}
    | {"save_strategy", "save_steps", "save_total_limit", "load_best_model_at_end"}
    | {"metric_for_best_model", "greater_is_better"}
)
"""The trainer's parts are made from these, so a later change is refused."""
_READ_WHEN_NEEDED = frozenset(
    {"resume_from_checkpoint", "eval_on_start", "neftune_noise_alpha", "prediction_loss_only"}
    | {"include_for_metrics", "predict_with_generate", "generation_max_length"}
    | {"generation_num_beams", "push_to_hub", "hub_token", "hub_private_repo", "hub_model_id"}
    | {"hub_strategy", "hub_revision"}
)
_READ_BY_OTHERS = frozenset(
    {"do_train", "do_eval", "do_predict", "local_rank", "log_on_each_node", "run_name", "project"}
    | {"trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"}
)
"""By the script, by transformers' callbacks, or by the arguments' own properties."""
_ALWAYS_SO = frozenset(
    {"eval_accumulation_steps", "eval_use_gather_object", "ddp_find_unused_parameters"}
    | {"restore_callback_states_from_checkpoint", "enable_jit_checkpoint", "hub_always_push"}
)
"""The loop does what these ask for in any case."""
_HONOURED = _BUILT_FROM | _READ_WHEN_NEEDED | _READ_BY_OTHERS | _ALWAYS_SO

GENERATION = frozenset(
    {"predict_with_generate", "generation_max_length", "generation_num_beams", "generation_config"}
)

_OWN_SYNC = "The trainer synchronises the processes in its own way, so remove it."
_OWN_OPTIMIZER = "Build the optimizer yourself, and pass it as optimizers=(optimizer, None)."
_LIGER = "Apply the kernels to the model before you pass it."
_WHOLE_SET = "Use preprocess_logits_for_metrics to keep what compute_metrics gets small."
_REMEDIES = {
    "accelerator_config": "Remove it: per_device_train_batch_size is always for one process.",
    "average_tokens_across_devices": "Tokens always count over all processes, so remove it.",
    "batch_eval_metrics": _WHOLE_SET,
    "bf16_full_eval": "Use bf16, or cast the model yourself before evaluate().",
    "dataloader_in_order": "A run resumes exactly only with its batches in order, so remove it.",
    "ddp_broadcast_buffers": _OWN_SYNC,
    "ddp_bucket_cap_mb": _OWN_SYNC,
    "ddp_static_graph": _OWN_SYNC,
    "debug": "Add callback_trainer's PrecisionChecker callback.",
    "deepspeed": "To shard the model and the optimizer, use fsdp=True.",
    "eval_do_concat_batches": f"The batches' outputs are always joined. {_WHOLE_SET}",
    "fp16_full_eval": "Use fp16, or cast the model yourself before evaluate().",
    "fsdp_config": "Use fsdp=True alone, with config={'shard_size': n} for groups of n.",
    "ignore_data_skip": "A resume always goes on with the next example, so remove it.",
    "include_num_input_tokens_seen": "Count them in a pre_step_callback, with self.record().",
    "liger_kernel_config": _LIGER,
    "logging_nan_inf_filter": "To let such updates through, pass config={'skip_nonfinite': False}.",
    "optim_target_modules": _OWN_OPTIMIZER,
    "parallelism_config": "Pass config={'tensor_parallel': n}, or use fsdp=True.",
    "save_on_each_node": "Put output_dir on a file system that all machines share.",
    "save_only_model": "Use save_strategy='no', with config={'export_every': n}.",
    "skip_memory_metrics": "On a GPU, every log record has peak_memory_mb, so remove it.",
    "sortish_sampler": "Use train_sampling_strategy='group_by_length'.",
    "torch_compile_mode": "Call model.compile(mode=...) yourself, in place of torch_compile.",
    "torch_empty_cache_steps": "Call torch.cuda.empty_cache() in a post_optimizer_step_callback.",
    "use_liger_kernel": _LIGER,
}
_UNKNOWN = "callback_trainer does not know it. Remove it, or install a later callback_trainer."
_CHOICES = {
    "hub_strategy": (("end", "every_save"), "To keep checkpoints elsewhere, add Mirror."),
    "train_sampling_strategy": (
        ("random", "sequential", "group_by_length"),
        "Use 'group_by_length', or override get_train_dataloader().",
    ),
}
"""Arguments of which only some values are honoured, with the remedy for the others."""


def plain(value: Any) -> Any:
    """An enum's text. Any other value as it is."""
    return getattr(value, "value", value)


def defaults_of(args: Any) -> dict[str, Any]:
    """Of transformers' own fields. Those that a script's subclass adds are the script's to read."""
    theirs = next(c for c in type(args).__mro__ if c.__module__.startswith("transformers."))
    return {
        field.name: (
            field.default
            if field.default_factory is dataclasses.MISSING
            else field.default_factory()
        )
        for field in dataclasses.fields(theirs)
    }


def changed(args: Any) -> dict[str, Any]:
    """The arguments that differ from transformers' defaults."""
    found = {}
    for name, default in defaults_of(args).items():
        value = plain(getattr(args, name))
        if value != default and not _is_filled_in(name, value, default):
            found[name] = value
    return found


def _is_filled_in(name: str, value: Any, default: Any) -> bool:
    """Whether `TrainingArguments` itself has put this value in the default's place."""
    if name == "accelerator_config":
        return bool(value == type(value)())
    if name == "fsdp_config":
        return not any(value.values())
    return value == [] and not default


def refuse_unsupported(args: Any, not_here: Collection[str] = ()) -> None:
    """`not_here` are those that only `Seq2SeqTrainer` honours."""
    if not isinstance(args, transformers.TrainingArguments):
        raise ConfigError(
            f"`args` takes transformers' TrainingArguments, not a {type(args).__name__}."
        )
    faults = []
    for name, value in changed(args).items():
        if name in not_here:
            faults.append(f"{name}: Use Seq2SeqTrainer.")
        elif name not in _HONOURED:
            faults.append(f"{name}: {_REMEDIES.get(name, _UNKNOWN)}")
        elif name in _CHOICES and value not in _CHOICES[name][0]:
            faults.append(f"{name}={value!r}: {_CHOICES[name][1]}")
    if faults:
        raise ConfigError("\n  ".join(["These TrainingArguments cannot be honoured:", *faults]))


def as_built(args: Any) -> dict[str, Any]:
    return {name: copy.deepcopy(getattr(args, name, None)) for name in _BUILT_FROM}


def refuse_changes(args: Any, built: dict[str, Any]) -> None:
    if names := sorted(name for name in built if getattr(args, name, None) != built[name]):
        raise ConfigError(
            f"args.{names[0]} was changed after the trainer was built, which has no effect. Build "
            "a new trainer with these arguments."
        )
