"""What holds around each stage, whatever its overrides and callbacks do. See `Guard`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..checkpoint.folders import usual_folder
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
from ..core.markers import SkipBody
from ..core.stage import Guard
from ..randomness import preserved_randomness
from . import updates
from .assembly import own_config
from .losses import checked_weight
from .run.session import Session

if TYPE_CHECKING:
    from .trainer import Trainer

Call = Callable[..., Any]


def frames_for(stage: str, inherited: Guard) -> Guard:
    return _nested(inherited, *_FRAMES.get(stage, ()))


def _nested(*layers: Guard) -> Guard:
    """One pair of frames out of several, the first outermost."""

    def join(outer: Call, inner: Call) -> Call:
        return lambda call, /, *args, **kwargs: outer(
            functools.partial(inner, call), *args, **kwargs
        )

    sides = ([frame for frame in side if frame] for side in zip(*layers, strict=True))
    return Guard(*(functools.reduce(join, side) if side else None for side in sides))


def _within(context: Callable[[Trainer], contextlib.AbstractContextManager[Any]]) -> Call:
    def frame(call: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        with context(trainer):
            return call(trainer, *args, **kwargs)

    return frame


def _any_rank_can_skip(stage: str) -> Guard:
    """Ranks meet just before the body; one whose callback skipped comes to say so."""

    def outer(call: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        engine = trainer._engine
        before = engine.reached[stage]
        result = call(trainer, *args, **kwargs)
        if engine.reached[stage] == before:
            engine.ranks.any(stage, True)
        return result

    def inner(body: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        engine = trainer._engine
        engine.reached[stage] += 1
        if engine.ranks.any(stage, False):
            raise SkipBody
        engine.ran[stage] += 1
        return body(trainer, *args, **kwargs)

    return Guard(outer, inner)


@contextlib.contextmanager
def _leaving_training_alone(trainer: Trainer) -> Iterator[None]:
    engine = trainer._engine
    modules = list(trainer.unwrapped_model.modules())
    modes, outermost = [module.training for module in modules], engine.held is None
    with preserved_randomness(trainer.device) as generators:
        engine.held = engine.held or (generators, modes)
        try:
            yield
        finally:
            engine.held = None if outermost else engine.held
            trainer.model.training = modes[0]
            for module, mode in zip(modules, modes, strict=True):
                if module.training != mode:
                    module.training = mode


@contextlib.contextmanager
def _evaluating(trainer: Trainer) -> Iterator[None]:
    was_training, trainer.training = trainer.training, False
    trainer.model.eval()
    try:
        yield
    finally:
        trainer.training = was_training


def _weigh_eval_batch(body: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    batch = updates.first_argument(args, kwargs, "batch")
    trainer._engine.eval_weight = checked_weight(trainer.batch_weight(batch))
    return body(trainer, *args, **kwargs)


def _rewriting(stage: str, name: str, rewrite: Callable[[Trainer, Any], Any]) -> Guard:
    """Let pre-callbacks see an argument in its final form."""

    def outer(call: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        argument = trainer._callback_plan.stage(stage).arguments.get(name)
        if argument is not None:
            args, kwargs = argument.write(
                args, kwargs, rewrite(trainer, argument.read(args, kwargs))
            )
        return call(trainer, *args, **kwargs)

    return Guard(outer)


def _as_config(trainer: Trainer, config: Any) -> Any:
    # A subclass's constructor may mean something else by `config`.
    return (
        own_config(trainer, config)
        if isinstance(config, TrainerConfig | Mapping | None)
        else config
    )


def _whole_init(call: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> None:
    # Until the processes connect, so that @main_process_only works on pre-init.
    trainer.rank = int(os.environ.get("RANK", 0))
    trainer.world_size = int(os.environ.get("WORLD_SIZE", 1))
    call(trainer, *args, **kwargs)
    if not hasattr(trainer, "_engine"):
        raise ConfigError(f"{type(trainer).__name__}.__init__ must call super().__init__().")


def _start_in_training_mode(body: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """Models from a hub arrive in eval mode. Before post-callbacks, which may freeze parts."""
    model = body(trainer, *args, **kwargs)
    return model.train() if isinstance(model, nn.Module) and not model.training else model


def _settle_saves(body: Call, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    result = body(trainer, *args, **kwargs)
    trainer._engine.saver.finish(trainer)
    return result


def _saving(stage: str, kind: str) -> tuple[Guard, ...]:
    def folder(trainer: Trainer, destination: Any) -> Path:
        usual = usual_folder(trainer._engine.run_folder, kind, trainer.global_step)
        return usual if destination is None else Path(destination)

    return _rewriting(stage, "destination", folder), _ASIDE, _any_rank_can_skip(stage)


_ASIDE = Guard(_within(_leaving_training_alone))
_FRAMES: dict[str, tuple[Guard, ...]] = {
    "init": (Guard(_whole_init), _rewriting("init", "config", _as_config)),
    "create-model": (Guard(inner=_start_in_training_mode),),
    "train": (
        Guard(_within(Session.open)),
        _any_rank_can_skip("train"),
        Guard(inner=_settle_saves),
    ),
    "epoch": (
        Guard(_within(lambda trainer: trainer._engine.session.flow.around_epoch())),
        _any_rank_can_skip("epoch"),
        Guard(inner=_within(lambda trainer: trainer._engine.session.flow.around_epoch_body())),
    ),
    "step": (Guard(updates.whole_step, updates.step_body),),
    "loss": (Guard(updates.autocast_whole),),
    "backward": (Guard(updates.whole_backward, updates.backward_body),),
    "optimizer-step": (Guard(updates.whole_update, updates.update_body),),
    "evaluate": (
        _ASIDE,
        Guard(_within(_evaluating)),
        _any_rank_can_skip("evaluate"),
        Guard(inner=_within(lambda trainer: torch.no_grad())),
    ),
    "eval-step": (Guard(updates.autocast_whole, _weigh_eval_batch),),
    "log": (_ASIDE,),
    "save": _saving("save", "checkpoint"),
    "snapshot": _saving("snapshot", "snapshot"),
    "export": _saving("export", "export"),
    "commit": (_ASIDE,),
    "load": (_rewriting("load", "path", lambda _, path: Path(path)), _any_rank_can_skip("load")),
}
