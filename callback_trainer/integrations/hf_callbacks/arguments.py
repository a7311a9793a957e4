"""A trainer's config as transformers' `TrainingArguments`."""

from typing import Any

from ..._compat.training_arguments import arguments_on
from ...training.trainer import Trainer


def training_arguments(trainer: Trainer) -> Any:
    config = trainer.config
    intervals: dict[str, Any] = {}
    evaluations = config.eval_every if trainer.control.can_evaluate else None
    for name, every in (
        ("logging", config.log_every),
        ("eval", evaluations),
        ("save", config.save_every),
    ):
        intervals[f"{name}_strategy"] = {None: "no", "epoch": "epoch"}.get(every, "steps")  # type: ignore[arg-type]
        if isinstance(every, int):
            intervals[f"{name}_steps"] = every
    arguments = arguments_on(
        trainer.device,
        output_dir=str(trainer.run_folder),
        per_device_train_batch_size=config.batch_size,
        per_device_eval_batch_size=config.eval_batch_size or config.batch_size,
        gradient_accumulation_steps=config.gradient_accumulation_steps,
        num_train_epochs=config.epoch_limit or 1,
        max_steps=config.max_steps or -1,
        learning_rate=config.learning_rate,
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm or 0.0,
        lr_scheduler_type=config.scheduler.replace("wsd", "warmup_stable_decay"),
        warmup_steps=config.warmup_steps,
        logging_first_step=config.log_first_step,
        eval_delay=config.eval_delay,
        save_total_limit=config.keep_last,
        metric_for_best_model=config.metric_for_best or "loss",
        greater_is_better=trainer.metric_criterion().greater,
        dataloader_num_workers=config.num_workers,
        seed=config.seed or 0,
        disable_tqdm=not config.progress,
        use_cpu=trainer.device.type == "cpu",
        report_to="none",
        accelerator_config={"use_configured_state": True},  # or it resets accelerate's state
        **intervals,
    )
    # Afterwards, so that they describe the run without changing anything in the process.
    arguments.bf16, arguments.fp16 = (config.mixed_precision == name for name in ("bf16", "fp16"))
    arguments.load_best_model_at_end = config.load_best_at_end
    arguments.evaluation_strategy = arguments.eval_strategy  # its name in older callbacks
    return arguments
