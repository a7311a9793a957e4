"""What holds around each stage, whatever its overrides and callbacks do. See `Guard`."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from ...checkpoint.folders import usual_folder
from ...config.errors import ConfigError
from ...config.schema import TrainerConfig
from ...core.markers import SkipBody
from ...core.stage import Guard
from ...distributed.kernels import postpone_kernels
from ...errors import TrainingError
from ...metrics.scores import Scores
from ..evaluator import checked_result
from ..parts import Parts
from ..setup.assignments import show_optimizers
from ..setup.build import own_config
from ..stages import Call, Stages, first_argument
from ..triggers import INTERVALS
from . import step, update
from .epoch import EpochLoop, RunIsOver
from .run import Run, RunPhase
from .tracebacks import hide_plumbing


class Guarded(Stages, Protocol):
    """The trainer, with the run that is under way."""

    _loop_session: Run | None
    rank: int
    world_size: int


def guard_for(stage: str, inherited: Guard) -> Guard:
    ours = _GUARDS.get(stage, Guard(_isolated if stage in INTERVALS else None))
    if inherited.outer is None or ours.outer is None:
        return ours._replace(outer=ours.outer or inherited.outer)
    outer, inner = inherited.outer, ours.outer
    return ours._replace(
        outer=lambda call, /, *args, **kwargs: outer(
            functools.partial(inner, call), *args, **kwargs
        )
    )


def running_loop(trainer: Guarded) -> EpochLoop:
    if trainer._loop_session is None:
        raise TrainingError("epoch() and iter_batches() are parts of a run. Call train() instead.")
    return trainer._loop_session.begin()


@contextlib.contextmanager
def running(trainer: Guarded) -> Iterator[EpochLoop]:
    """The run's course, which an override's lines around `super().train()` are no part of."""
    yield running_loop(trainer)
    assert trainer._loop_session is not None
    trainer._loop_session.end()


def _rewrite(trainer: Stages, stage: str, name: str, change: Call, args: Any, kwargs: Any) -> Any:
    """The arguments with one of them in its final form, for pre-callbacks to see."""
    argument = trainer._callback_plan.stage(stage).arguments.get(name)
    if argument is None:
        return args, kwargs
    return argument.write(args, kwargs, change(argument.read(args, kwargs)))


# Any rank can skip for all: a collective just before the body tells the others of it.


def _is_skipped_elsewhere(trainer: Stages, stage: str) -> bool:
    return trainer._loop_parts.ranks.any(stage, False)


def _tell_of_skip(stage: str, trainer: Stages, result: Any) -> Any:
    trainer._loop_parts.ranks.any(stage, True)
    return result


# Building


def _whole_init(call: Call, trainer: Guarded, /, *args: Any, **kwargs: Any) -> None:
    def as_config(config: Any) -> Any:
        # A subclass's constructor may mean something else by `config`.
        is_config = isinstance(config, TrainerConfig | Mapping | None)
        return own_config(trainer, config) if is_config else config

    # Until the processes connect, so that @main_process_only works on pre-init.
    trainer.rank = int(os.environ.get("RANK", 0))
    trainer.world_size = int(os.environ.get("WORLD_SIZE", 1))
    args, kwargs = _rewrite(trainer, "init", "config", as_config, args, kwargs)
    call(trainer, *args, **kwargs)
    if not isinstance(getattr(trainer, "_loop_parts", None), Parts):
        raise ConfigError(f"{type(trainer).__name__}.__init__ must call super().__init__().")
    trainer._loop_parts.blueprint.is_complete = True


def _model_body(body: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    """Models from a hub arrive in eval mode. Before post-callbacks, which may freeze parts."""
    model = body(trainer, *args, **kwargs)
    if not isinstance(model, nn.Module):
        return model
    postpone_kernels(model)
    return model if model.training else model.train()


# The run and its epochs


def _whole_train(call: Call, trainer: Guarded, /, *args: Any, **kwargs: Any) -> Any:
    if trainer._loop_session is not None:
        raise TrainingError("train() is already running. To go on longer, raise the limits.")
    parts = trainer._loop_parts
    if not parts.run_folder.is_absolute():
        parts.config.output_dir = parts.run_folder.absolute()
    session = Run(trainer)
    try:
        with session.open():
            trainer._loop_session = session
            return call(trainer, *args, **kwargs)
    except Exception as error:
        hide_plumbing(error)
        raise error  # on Python 3.10, a bare `raise` would bring the old traceback back
    finally:
        trainer._loop_session = None


def _train_body(body: Call, trainer: Guarded, /, *args: Any, **kwargs: Any) -> Any:
    session = trainer._loop_session
    assert session is not None
    if _is_skipped_elsewhere(trainer, "train"):
        raise SkipBody
    result = trainer._loop_parts.state
    try:
        trainer._loop_parts.triggers.is_starting = True
        with contextlib.suppress(RunIsOver):
            result = body(trainer, *args, **kwargs)
        session.end()
    except BaseException as error:
        session.rescue(error)
        raise
    session.note_return()
    return result


def _whole_epoch(call: Call, trainer: Guarded, /, *args: Any, **kwargs: Any) -> Any:
    return running_loop(trainer).whole_epoch(functools.partial(call, trainer, *args, **kwargs))


def _epoch_body(body: Call, trainer: Guarded, /, *args: Any, **kwargs: Any) -> Any:
    if _is_skipped_elsewhere(trainer, "epoch"):
        raise TrainingError(_EPOCH_SKIPPED)
    return running_loop(trainer).epoch_body(functools.partial(body, trainer, *args, **kwargs))


def _epoch_skipped(trainer: Stages, result: Any) -> None:
    _tell_of_skip("epoch", trainer, result)
    raise TrainingError(_EPOCH_SKIPPED)


_EPOCH_SKIPPED = "A skipped epoch makes no update. Set control.should_stop instead."

# Stages beside training


def _isolated(call: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    with trainer._loop_parts.isolation.isolating(trainer._loop_parts.model.module):
        return call(trainer, *args, **kwargs)


def _whole_evaluation(call: Call, trainer: Guarded, /, *args: Any, **kwargs: Any) -> Any:
    parts = trainer._loop_parts
    honour_resume(trainer)
    with (
        _as_own_evaluation(trainer),
        parts.evaluator.eval_mode(trainer),
        parts.recorder.diverted_to(Scores()) as of_callbacks,
    ):
        result = call(trainer, *args, **kwargs)
    recorded = of_callbacks.means(parts.ranks)
    return {**recorded, **result} if recorded and isinstance(result, Mapping) else result


@contextlib.contextmanager
def _as_own_evaluation(trainer: Stages) -> Iterator[None]:
    """One that a callback starts within the loop's own must not pass for that."""
    if trainer.training:
        yield
    else:
        with trainer._loop_parts.triggers.while_serving(None):
            yield


def _evaluation_body(body: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    if _is_skipped_elsewhere(trainer, "evaluate"):
        raise SkipBody(_result_of_skip(trainer, None))
    with torch.no_grad():
        result = body(trainer, *args, **kwargs)
    trainer._loop_parts.weigher.agree()
    if result is None and trainer._loop_parts.triggers.serving == "evaluate":
        checked_result(result)
    return result


def _evaluation_skipped(trainer: Stages, result: Any) -> Any:
    return _result_of_skip(trainer, _tell_of_skip("evaluate", trainer, result))


def _result_of_skip(trainer: Stages, own: Any) -> Any:
    results = trainer._loop_parts.ranks.gather("a skipped evaluation", own)
    return next((result for result in results if result is not None), None)


def _eval_step_body(body: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
    if trainer._loop_parts.strategy.share_skip(False):
        raise SkipBody
    trainer._loop_parts.evaluator.weigh(trainer, first_argument(args, kwargs, "batch"))
    return body(trainer, *args, **kwargs)


def honour_resume(trainer: Guarded) -> None:
    """Before a new trainer's model is used without `train()`, which is what resumes otherwise."""
    parts, resume = trainer._loop_parts, trainer._loop_parts.config.resume
    is_new = parts.blueprint.is_complete and parts.checkpointer.is_blank
    if trainer._loop_session is not None or not is_new or parts.state.global_step:
        return
    if isinstance(resume, Path):
        parts.checkpointer.load_for_use(trainer, resume)
    elif resume == "auto":
        parts.identity.refuse_untrained_use(parts.run_folder, parts.notices.warn_once)


def _saving(stage: str, kind: str) -> Guard:
    def outer(call: Call, trainer: Guarded, /, *args: Any, **kwargs: Any) -> Any:
        parts = trainer._loop_parts
        honour_resume(trainer)
        usual = usual_folder(parts.run_folder, kind, parts.state.global_step)

        def folder(destination: Any) -> Path:
            return usual if destination is None else Path(destination)

        args, kwargs = _rewrite(trainer, stage, "destination", folder, args, kwargs)
        with parts.optimizers.evaluating() if kind == "export" else contextlib.nullcontext():
            return _isolated(call, trainer, *args, **kwargs)

    def inner(body: Call, trainer: Stages, /, *args: Any, **kwargs: Any) -> Any:
        if _is_skipped_elsewhere(trainer, stage):
            raise SkipBody
        parts = trainer._loop_parts
        if not parts.triggers.is_running:
            _spare_another_run(parts, kind, first_argument(args, kwargs, "destination"))
        if kind != "export":
            parts.inbox.restart_clock()
        return body(trainer, *args, **kwargs)

    return Guard(outer, inner, functools.partial(_tell_of_skip, stage))


def _spare_another_run(parts: Parts, kind: str, destination: Any) -> None:
    """For a save by hand. An export of step 0 takes the place of nothing that was trained."""
    has_trained = parts.state.global_step > 0
    if Path(destination or "").is_relative_to(parts.run_folder) and (
        has_trained or kind != "export"
    ):
        parts.identity.refuse_foreign_folder(parts.run_folder, is_blank=not has_trained)


def _commit_body(body: Call, trainer: Guarded, /, *args: Any, **kwargs: Any) -> Any:
    result = body(trainer, *args, **kwargs)
    if trainer._loop_session is not None:
        arguments = trainer._callback_plan.stage("commit").arguments
        path, kind = (arguments[name].read(args, kwargs) for name in ("path", "kind"))
        trainer._loop_parts.logger.journal.sync()
        trainer._loop_session.folder.note_saved(Path(path), kind)
    return result


# Loading


def refuse_wrong_moment(trainer: Stages, method: str) -> None:
    parts = trainer._loop_parts
    if not parts.triggers.is_running and parts.accumulator.step is None:
        update.drop_window(parts)  # a step() by hand has left it open
    if not parts.accumulator.is_between_windows:
        raise TrainingError(
            f"{method}() was called while gradients are being gathered for an update. Call it "
            "between updates: in post-optimizer-step, post-log, post-evaluate or post-epoch."
        )
    if parts.recorder.scores is not None and parts.recorder.scores.is_in_batch:
        raise TrainingError(
            f"{method}() was called within an evaluation. Call it in post-evaluate."
        )


def _whole_load(call: Call, trainer: Guarded, /, *args: Any, **kwargs: Any) -> Any:
    refuse_wrong_moment(trainer, "load")
    if trainer._loop_session is not None:
        trainer._loop_session.end_if_over()
    args, kwargs = _rewrite(trainer, "load", "path", Path, args, kwargs)
    return call(trainer, *args, **kwargs)


def _load_body(body: Call, trainer: Guarded, /, *args: Any, **kwargs: Any) -> Any:
    if _is_skipped_elsewhere(trainer, "load"):
        _refuse_skipping_a_resume(trainer)
        raise SkipBody
    result = body(trainer, *args, **kwargs)
    show_optimizers(trainer)
    trainer._loop_parts.inbox.withdraw_requests()
    if trainer._loop_session is not None and trainer._loop_session.phase is RunPhase.RESUMING:
        trainer._loop_session.check_loaded_scores()
    if trainer._loop_session is not None and trainer._loop_session.phase is RunPhase.TRAINING:
        path = trainer._callback_plan.stage("load").arguments["path"].read(args, kwargs)
        trainer._loop_session.go_back_to(Path(path).absolute())
    return result


def _load_skipped(trainer: Guarded, result: Any) -> Any:
    _tell_of_skip("load", trainer, result)
    _refuse_skipping_a_resume(trainer)
    return result


def _refuse_skipping_a_resume(trainer: Guarded) -> None:
    if trainer._loop_session is not None and trainer._loop_session.phase is RunPhase.RESUMING:
        raise TrainingError("Skipping load would overwrite this run. Choose another output_dir.")


_GUARDS = {
    "init": Guard(_whole_init),
    "create-model": Guard(inner=_model_body),
    "train": Guard(_whole_train, _train_body, functools.partial(_tell_of_skip, "train")),
    "epoch": Guard(_whole_epoch, _epoch_body, _epoch_skipped),
    "step": Guard(step.whole_step, step.step_body, step.batch_skipped),
    "loss": Guard(step.with_autocast),
    "backward": Guard(step.whole_backward, step.backward_body, step.backward_skipped),
    "optimizer-step": Guard(update.whole_update, update.update_body, update.update_skipped),
    "evaluate": Guard(_whole_evaluation, _evaluation_body, _evaluation_skipped),
    "eval-step": Guard(step.with_autocast, _eval_step_body, step.batch_skipped),
    "save": _saving("save", "checkpoint"),
    "snapshot": _saving("snapshot", "snapshot"),
    "export": _saving("export", "export"),
    "commit": Guard(_isolated, _commit_body),
    "load": Guard(_whole_load, _load_body, _load_skipped),
}
