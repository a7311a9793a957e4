"""A trainer's optimizers: one or several by name, and which of them an update steps."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..checkpoint.errors import CheckpointError
from ..config.errors import ConfigError
from ..core.errors import suggest
from ..errors import TrainingError
from .combined import CombinedOptimizer, CombinedScheduler
from .gradients import clear_gradients, clears_to_none, clip, has_gradients, parameters_of
from .master_weights import is_half
from .scheduled import Named, Report, ScheduledOptimizer, StepCount
from .schedules import Schedule, follows_metric, step_of_collapse

ONLY = "default"
"""The name of an optimizer that was not given in a dict."""
_LONGEST_TRIAL = 10_000  # steps of a scheduler; one that counts epochs is over long before


class Optimizers:
    """All of a trainer's optimizers, each with its scheduler."""

    def __init__(self, report: Report, scheduler_every: str | None = None) -> None:
        self._scheduler_every = scheduler_every
        self._steps_per_epoch: int | None = None
        self.by_name: dict[str, ScheduledOptimizer] = {}
        self.are_named = False
        """They were given as a dict."""
        self.active: Collection[str] = ()
        """The names that the coming update steps."""
        self._stepping: list[ScheduledOptimizer] = []
        self.needs_check = False
        """Something has been replaced since `check`."""
        self._report = report
        self.is_half_applied = False
        """An error came while an update was changing the weights."""
        self._scheduled_for: int | None = None
        """The run's length when the schedulers were set."""
        self._steps, self._steps_before = StepCount(), 0
        self._is_training = False
        self._training_weights: list[tuple[Tensor, Tensor]] = []

    # What there is

    def set_optimizers(self, given: Any) -> None:
        if isinstance(given, CombinedOptimizer):
            given = given.by_name
        named = given if isinstance(given, Mapping) else {ONLY: given}
        usable = all(isinstance(n, str) and hasattr(o, "param_groups") for n, o in named.items())
        if not (named and usable):
            raise ConfigError(
                "create_optimizer() must give an optimizer, or a dict of them by name, not "
                f"{given!r:.200}."
            )
        before, self.by_name = self.by_name, {}
        for name, optimizer in named.items():
            each = before.get(name) or ScheduledOptimizer(optimizer, self._steps, self._report)
            if each.optimizer is not optimizer:
                each.replace(optimizer)
            self.by_name[name] = each
        self.are_named = isinstance(given, Mapping)
        self.activate(tuple(self.by_name))
        if self._is_training:
            self.set_training(True)
        self.note_change()

    def set_schedulers(self, given: Any, total_steps: int | None) -> None:
        if isinstance(given, CombinedScheduler):
            given = given.by_name
        if not isinstance(given, Mapping):
            if given is not None and len(self.by_name) > 1:
                raise ConfigError(
                    "Several optimizers need a dict of schedulers, with the names "
                    f"{', '.join(self.by_name)}. Build each on self.optimizers[name]."
                )
            given = dict.fromkeys(self.by_name, given)
        self._refuse_unknown(given, "There is a scheduler for")
        for name, each in self.by_name.items():
            each.set_scheduler(given.get(name), by_epoch=self._scheduler_every == "epoch")
        self._scheduled_for = total_steps
        self.note_change()

    def note_change(self) -> None:
        self.needs_check = True

    def _refuse_unknown(self, names: Collection[str], context: str) -> None:
        for name in names:
            if name not in self.by_name:
                advice = suggest(str(name), self.by_name)
                raise ConfigError(f"{context} {name!r}, but no optimizer of that name. {advice}")

    def check(self, model: nn.Module) -> None:
        known = {id(parameter) for parameter in model.parameters()}
        if strangers := sum(id(parameter) not in known for parameter in self.parameters()):
            raise ConfigError(
                f"{strangers} of the optimizer's parameters are not the final model's. If a "
                "callback replaces the model, pass a factory: optimizer=lambda parameters: ... "
                "Anything else that is trained must be part of the model."
            )
        has_half_weights = any(map(is_half, model.parameters()))
        for each in self.by_name.values():
            if has_half_weights:
                each.master_weights.attach(each.optimizer, each.needs_closure)
            if getattr(each.scheduler, "optimizer", each.optimizer) is not each.optimizer:
                raise ConfigError(
                    "The scheduler belongs to another optimizer than the trainer's. Pass a "
                    "factory, scheduler=lambda optimizer: ..., and assign a new trainer.scheduler "
                    "along with a new trainer.optimizer."
                )
        self.needs_check = False

    def check_scheduler_every(self, total_steps: int | None, steps_per_epoch: int | None) -> None:
        """Before training: the key must have an effect, and be set if a scheduler looks wrong."""
        self._steps_per_epoch = steps_per_epoch
        schedulers = [each.scheduler for each in self.by_name.values()]
        timed = [each for each in schedulers if each is not None and not follows_metric(each)]
        if self._scheduler_every is not None:
            if self.plateau_schedulers() and not timed:
                raise ConfigError(
                    "scheduler_every has no effect on ReduceLROnPlateau, which steps after each "
                    "evaluation. Remove the key."
                )
            return
        if not (total_steps and steps_per_epoch and 1 < steps_per_epoch < total_steps):
            return
        for scheduler in timed:
            is_users = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, Schedule)
            if not is_users or scheduler.last_epoch > 0:
                continue
            if step := step_of_collapse(scheduler, min(total_steps // 2, _LONGEST_TRIAL)):
                raise ConfigError(
                    f"Stepped after each update, {type(scheduler).__name__} would take the "
                    f"learning rate down to a hundredth within {step} of this run's {total_steps} "
                    "updates. If it counts epochs, set `scheduler_every: epoch`. If that fall is "
                    "meant, set `scheduler_every: update`."
                )

    def as_dict(self) -> dict[str, Optimizer]:
        return {name: each.optimizer for name, each in self.by_name.items()}

    def as_given(self) -> Optimizer | dict[str, Optimizer]:
        return self.as_dict() if self.are_named else self.by_name[ONLY].optimizer

    def one_optimizer(self) -> Optimizer:
        if self.are_named:
            return CombinedOptimizer(self.as_dict(), self.step)
        return self.by_name[ONLY].optimizer

    def one_scheduler(self) -> Any:
        schedulers = {name: each.scheduler for name, each in self.by_name.items()}
        if self.are_named:
            return CombinedScheduler(schedulers, self.one_optimizer(), self.advance_schedules)
        return schedulers[ONLY]

    def plateau_schedulers(self) -> list[Any]:
        return [each.scheduler for each in self.by_name.values() if follows_metric(each.scheduler)]

    def parameters(self) -> list[nn.Parameter]:
        return _parameters_in(self.by_name.values())

    def stretch_schedules(self, total_steps: int | None) -> None:
        """The limits, or the data's length, may have changed since the schedulers were made."""
        before = self._scheduled_for
        for each in self.by_name.values():
            if isinstance(each.scheduler, Schedule):
                each.scheduler.stretch_to(total_steps)
            elif before and (total_steps or 0) > before and self._ends_at(each, before):
                raise ConfigError(
                    f"The scheduler was made for {before} updates, and the run now has "
                    f"{total_steps}. Build a new trainer with a scheduler of that length, which "
                    "will resume; if the data grows during the run, set max_steps."
                )

    def _ends_at(self, each: ScheduledOptimizer, update: int) -> bool:
        updates_per_step = (self._steps_per_epoch or 1) if each.steps_by_epoch else 1
        return each.ends_at(math.ceil(update / updates_per_step))

    # An update

    def activate(self, names: Any) -> None:
        names = (names,) if isinstance(names, str) else names
        if not isinstance(names, Collection) or not names:
            raise TrainingError(
                f"active_optimizers() must return some of {', '.join(self.by_name)}, not "
                f"{names!r}. To leave out an update, raise Skip in pre-optimizer-step."
            )
        self._refuse_unknown(names, "active_optimizers() returned")
        self.active = names
        self._stepping = [each for name, each in self.by_name.items() if name in names]

    def active_parameters(self) -> list[nn.Parameter]:
        return _parameters_in(self._stepping)

    def drop_inactive_gradients(self) -> None:
        if len(self._stepping) < len(self.by_name):
            needed = set(self.active_parameters())
            for parameter in self.parameters():
                if parameter not in needed:
                    parameter.grad = None

    def clip(self, max_norm: float) -> Tensor:
        """Each on its own. Returns the norm of all of them before clipping."""
        norms = [clip(parameters_of(each.optimizer), max_norm) for each in self._stepping]
        return norms[0] if len(norms) == 1 else torch.nn.utils.get_total_norm(norms)

    def note_rates(self) -> None:
        for each in self._stepping:
            each.note_rate()

    def step(self, closure: Callable[[], Tensor]) -> None:
        self.is_half_applied = True
        for each in self._stepping:
            each.step(closure)
        self.is_half_applied = False

    def advance_schedules(self) -> None:
        for each in self._stepping:
            each.advance_schedule()

    def end_epoch(self) -> None:
        for each in self.by_name.values():
            each.end_epoch()

    def note_update(self) -> None:
        for each in self._stepping:
            each.note_update()

    def clear_gradients(self) -> None:
        for each in self.by_name.values():
            each.master_weights.swap_out()
            clear_gradients(each.optimizer)

    def have_new_gradients(self) -> bool:
        """Since they were cleared. An optimizer that clears them in its own way cannot tell."""
        for each in self.by_name.values():
            if clears_to_none(each.optimizer) and has_gradients(parameters_of(each.optimizer)):
                return True
        return False

    def start_counting_steps(self) -> None:
        self._steps_before = self._steps.count

    def have_stepped(self) -> bool:
        return self._steps.count > self._steps_before

    def need_closure(self) -> bool:
        return any(each.needs_closure for each in self.by_name.values())

    def note_start_of_epoch(self) -> None:
        for each in self.by_name.values():
            each.note_start_of_epoch()

    def remove_groups_of_epoch(self) -> None:
        for each in self.by_name.values():
            each.remove_groups_of_epoch()

    def rates(self) -> dict[str, float]:
        """For the log: the first optimizer's rate, and with several, each under its name."""
        rates = {
            f"learning_rate_{name}": float(
                each.optimizer.param_groups[0].get("lr", 0) if each.rate is None else each.rate
            )
            for name, each in self.by_name.items()
        }
        return {"learning_rate": next(iter(rates.values()))} | (rates if self.are_named else {})

    # Optimizers that keep other weights for evaluation, as schedule-free ones do

    def _with_modes(self) -> list[Any]:
        optimizers = self.as_dict().values()
        return [o for o in optimizers if hasattr(o, "train") and hasattr(o, "eval")]

    def have_modes(self) -> bool:
        return bool(self._with_modes())

    def set_training(self, training: bool) -> None:
        self._is_training = training
        for optimizer in self._with_modes():
            if training:
                optimizer.train()
            else:
                optimizer.eval()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Their `eval()` and `train()` round the weights, so those are restored from a copy."""
        if not self._is_training:
            yield
            return
        parameters = [p for optimizer in self._with_modes() for p in parameters_of(optimizer)]
        self._training_weights = [(p.detach(), p.detach().clone()) for p in parameters]
        self.set_training(False)
        try:
            yield
        finally:
            self.set_training(True)
            for weight, kept in self._training_weights:
                weight.copy_(kept)
            self.forget_training_weights()

    def forget_training_weights(self) -> None:
        self._training_weights = []

    # State

    def settings(self) -> dict[str, Any]:
        """Their classes and hyperparameters as they were built, by names for a message."""
        return {
            f"{'optimizer' if name == ONLY else name}'s {key}": value
            for name, each in self.by_name.items()
            for key, value in each.settings().items()
        }

    def state_dict(self, parameters: Named) -> dict[str, Any]:
        return {name: each.state_dict(parameters) for name, each in self.by_name.items()}

    def check_fits(self, state: Mapping[str, Any], parameters: Named) -> None:
        if state.keys() != self.by_name.keys():
            raise CheckpointError(
                f"The checkpoint has the optimizers {', '.join(state)}, and this trainer has "
                f"{', '.join(self.by_name)}. Build the same ones, or start a new run from its "
                "weights with load_weights()."
            )
        for name, each in self.by_name.items():
            each.check_fits(state[name], parameters)

    def load_state_dict(self, state: Mapping[str, Any], parameters: Named) -> None:
        self.forget_training_weights()
        self.is_half_applied, self.needs_check = False, True
        self._is_training = True  # as it may have been when the state was saved
        for name, each in self.by_name.items():
            each.load_state_dict(state[name], parameters)


def _parameters_in(optimizers: Collection[ScheduledOptimizer]) -> list[nn.Parameter]:
    parameters: list[nn.Parameter] = []
    for each in optimizers:
        parameters += parameters_of(each.optimizer)
    return parameters if len(optimizers) == 1 else list(dict.fromkeys(parameters))
