"""Going back past a spike in the loss, and on without the batches that led to it."""

import math
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field
from pydantic.dataclasses import dataclass

from callback_trainer import (
    CheckpointError,
    ConfigError,
    Count,
    Positive,
    Skip,
    Trainer,
    TrainingError,
    pin_checkpoints,
    priority,
    set_aside,
    verify_checkpoint,
)

from .base import CHECKED, PerTrainer
from .rollback_history import (
    ROLLBACKS,
    Anchor,
    Retreat,
    RollbackState,
    read_retreats,
    write_retreat,
)

T = TypeVar("T")
_CALM_SHARE = 0.25
"""A loss above this part of the way to the limit may be the foot of a spike."""


@dataclass(config=CHECKED, eq=False)
class Rollback(PerTrainer[RollbackState]):
    """When the logged loss spikes, goes back to a saved state and leaves out the batches since.

    Only saves at fixed steps are gone back to. Those that a clock, a signal or an error causes
    would make the result depend on when the run was interrupted.
    """

    max_rollbacks: Count = 3
    """The run fails at the next spike after so many."""
    threshold: Annotated[float, Field(gt=0)] = 10.0
    """A spike is this many times the usual spread above the recent level, or is not finite."""
    every: Positive = 200
    """It takes a snapshot when the config's own saves leave a gap of this many updates."""

    def new_state(self, trainer: Trainer) -> RollbackState:
        return RollbackState()

    def pre_train_callback(self, trainer: Trainer) -> None:
        if trainer.config.log_every is None:
            raise ConfigError("Rollback watches the logged loss, but log_every is null. Set it.")
        trainer.control.handles_nonfinite = True
        if self.state_for(trainer).has_begun or trainer.global_step:
            self._catch_up(trainer)
        else:
            self._ask_for_snapshot(trainer)  # if the run resumes, loading cancels the request

    def post_load_callback(self, trainer: Trainer) -> None:
        state = self.state_for(trainer)
        state.has_begun, state.snapshot_step = True, None
        if trainer.is_running:
            self._catch_up(trainer)

    @priority(-math.inf)  # first, so that no callback sees a batch that is left out
    def pre_step_callback(self, trainer: Trainer) -> None:
        state = self.state_for(trainer)
        if state.retreats and state.omits(trainer.global_step, trainer.data_position):
            trainer.control.allow_idle_epoch = True
            raise Skip

    @priority(math.inf)  # last, so that the others have seen the record before the run goes back
    def post_log_callback(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        if trainer.control.serving != "log" or "loss" not in (metrics or {}):
            return
        state, loss, step = self.state_for(trainer), float(metrics["loss"]), trainer.global_step
        if not math.isfinite(loss) or loss > state.losses.limit(self.threshold):
            self._retreat(trainer, loss)
            return
        if loss <= state.losses.limit(self.threshold * _CALM_SHARE):
            state.calm_step = step
        state.losses.add(loss)
        if state.anchors and step >= state.anchors[-1].step + self.every:
            self._ask_for_snapshot(trainer)

    def _ask_for_snapshot(self, trainer: Trainer) -> None:
        self.state_for(trainer).snapshot_step = trainer.global_step
        trainer.control.should_snapshot = True

    @priority(math.inf)
    def around_save_callback(
        self, trainer: Trainer, destination: Any
    ) -> Generator[None, Any, None]:
        yield from self._anchoring(trainer, destination)

    @priority(math.inf)
    def around_snapshot_callback(
        self, trainer: Trainer, destination: Any
    ) -> Generator[None, Any, None]:
        yield from self._anchoring(trainer, destination)

    def _anchoring(self, trainer: Trainer, destination: Any) -> Generator[None, Any, None]:
        """The anchor is added before the save, so that the saved state knows itself as one."""
        state, run = self.state_for(trainer), trainer.run_folder
        if trainer.control.serving not in ("save", "snapshot") or not self._is_fixed_step(trainer):
            yield
            return
        if not state.has_begun and trainer.rank == 0 and (run / ROLLBACKS).exists():
            moved = set_aside(run, run / ROLLBACKS)
            trainer.report(f"Rollback: the run starts afresh, so its notes are now {moved}.")
        state.has_begun = True
        before, folder = state.anchors, _name_in_run(Path(destination).absolute(), run)
        state.add_anchor(Anchor(trainer.global_step, folder, trainer.data_position))
        _pin_anchors(trainer, state)
        if (yield) is None:  # a callback has skipped the save
            state.anchors = before
            _pin_anchors(trainer, state)

    def _is_fixed_step(self, trainer: Trainer) -> bool:
        config, step = trainer.config, trainer.global_step
        ends_epoch = step == trainer.state.epoch_start_step
        return (
            step == self.state_for(trainer).snapshot_step
            or not {"save", "snapshot"}.isdisjoint(trainer.control.due)
            or (ends_epoch and "epoch" in (config.save_every, config.snapshot_every))
        )

    def _retreat(self, trainer: Trainer, loss: float) -> None:
        state, step = self.state_for(trainer), trainer.global_step
        spike = f"the loss is {loss:.4g} at step {step}"
        if math.isfinite(loss):
            spike += f", far above its level of {state.losses.level():.4g}"
        if len(state.retreats) >= self.max_rollbacks:
            raise TrainingError(
                f"Rollback gives up after {len(state.retreats)} rollbacks: {spike}. Check the "
                f"examples that {ROLLBACKS} points to, lower learning_rate, or raise max_rollbacks."
            )
        trainer.finish_saving()
        anchor = _from_main(trainer, lambda: self._choose_anchor(trainer))
        if anchor is None:
            raise TrainingError(
                f"Rollback cannot go back: {spike}, and no state from before that is finite and "
                "whole. Resume from an earlier checkpoint, or check the model's initial weights."
            )
        retreat = Retreat(step, loss, anchor.step, anchor.position, trainer.data_position)
        number = len(state.retreats) + 1
        abandoned = [record for record in trainer.state.log_history if record["step"] > anchor.step]
        # Once this is written, a run that is killed completes the rollback when it resumes.
        _from_main(trainer, lambda: write_retreat(trainer.run_folder, number, retreat, abandoned))
        trainer.report(
            f"Rollback {number} of {self.max_rollbacks}: {spike}. The run goes back to step "
            f"{anchor.step}, and leaves out {_span(retreat)}. See {ROLLBACKS}.",
            "WARNING",
        )
        trainer.load(trainer.run_folder / anchor.folder)

    def _choose_anchor(self, trainer: Trainer) -> Anchor | None:
        state = self.state_for(trainer)
        anchors = state.anchors_before_trouble(trainer.global_step)[::-1]
        # If going on from the newest has failed twice at once, the harm is already in it.
        tried = [r.back_to for r in state.retreats[-2:] if r.back_to >= state.calm_step]
        if anchors and tried == [anchors[0].step] * 2:
            anchors = [*anchors[1:], anchors[0]]
        for anchor in anchors:
            try:
                if verify_checkpoint(trainer.run_folder / anchor.folder):
                    return anchor
            except CheckpointError as error:
                trainer.report(f"Rollback cannot use step {anchor.step}: {error}", "WARNING")
        return None

    def _catch_up(self, trainer: Trainer) -> None:
        """A loaded state does not know of the rollbacks that came after it was saved."""
        state, run = self.state_for(trainer), trainer.run_folder
        written = _from_main(trainer, lambda: read_retreats(run))
        state.anchors = _from_main(
            trainer, lambda: [a for a in state.anchors if (run / a.folder).is_dir()]
        )
        known = len(state.retreats)
        later = [retreat for number, retreat in sorted(written.items()) if number > known]
        back_to = min((retreat.back_to for retreat in later), default=math.inf)
        if trainer.global_step <= back_to:
            state.retreats = [*state.retreats, *later]
            _pin_anchors(trainer, state)
            if not state.anchors:
                self._ask_for_snapshot(trainer)
        elif earlier := [anchor for anchor in state.anchors if anchor.step <= back_to]:
            trainer.report(f"Rollback: completing the way back to step {back_to}.")
            trainer.load(run / earlier[-1].folder)


def _name_in_run(folder: Path, run: Path) -> str:
    """A name that still holds after the run folder has been moved."""
    return (folder.relative_to(run) if folder.is_relative_to(run) else folder).as_posix()


def _pin_anchors(trainer: Trainer, state: RollbackState) -> None:
    if trainer.rank == 0:
        pin_checkpoints(trainer.run_folder, [anchor.folder for anchor in state.anchors])


def _from_main(trainer: Trainer, work: Callable[[], T]) -> T:
    """The main process's result, on all."""
    result: Any = trainer.gather(work() if trainer.rank == 0 else None)[0]
    return result  # type: ignore[no-any-return]


def _span(retreat: Retreat) -> str:
    (first_epoch, start), (last_epoch, end) = retreat.omitted_from, retreat.omitted_until
    if first_epoch == last_epoch:
        return f"examples {start} up to {end} of epoch {first_epoch}"
    return f"example {start} of epoch {first_epoch} up to example {end} of epoch {last_epoch}"
