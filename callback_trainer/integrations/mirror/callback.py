"""A copy of the run in another store, from which it goes on when its machine is lost."""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from ...callbacks.base import CHECKED, PerTrainer
from ...checkpoint.errors import CheckpointError
from ...checkpoint.folders import usual_folder
from ...config.credentials import hide_in_options, hide_in_text, hide_in_url, without_hidden
from ...config.errors import ConfigError
from ...config.schema import Count
from ...core.errors import UserError
from ...core.markers import priority
from ...training.control import Ending
from ...training.trainer import Trainer
from .copier import Copier, cause_of, pause_after
from .store import RemoteRun, check_url
from .sync import Synchroniser, Wanted, has_resumable

T = TypeVar("T")


@dataclasses.dataclass
class Link:
    is_on: bool = True
    synchroniser: Synchroniser | None = None
    copier: Copier | None = None
    goes_on_from: int | None = None
    """The step at which the run has just started or loaded. The copy may be ahead of it."""
    elsewhere: dict[str, Path] = dataclasses.field(default_factory=dict)


@dataclass(config=ConfigDict(**CHECKED, hide_input_in_errors=True), eq=False)
class Mirror(PerTrainer[Link]):
    """Copies each saved folder and the run's records to `url`, in the background.

    A run whose folder is empty, or behind the copy, fetches the newest state and goes on from it.
    """

    url: str | Path
    """Any URL that fsspec knows, such as `s3://bucket/run`. It is for this one run alone."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for fsspec's file system."""
    retries: Count = 3
    """How often to try again at the start and the end. In between there is no limit."""

    def __post_init__(self) -> None:
        given = str(self.url), self.options
        if not given[0].strip() or (isinstance(self.url, Path) and ":" in self.url.parts[0][2:]):
            raise ConfigError("Mirror needs a URL as text, such as 's3://bucket/run', or a folder.")
        # The fields appear in recipes, so the credentials are kept apart from them.
        self._url, self._options = without_hidden(*given)
        self._lacks_credentials = (self._url, self._options) != given
        self.url, self.options = hide_in_url(given[0]), hide_in_options(given[1])
        check_url(self._url)

    def new_state(self, trainer: Trainer) -> Link:
        return Link()

    def turn_off(self, trainer: Trainer) -> None:
        """Have this trainer leave the store alone, as a trial run must."""
        self.state_for(trainer).is_on = False

    @priority(-math.inf)  # before callbacks that look at the run folder
    def pre_train_callback(self, trainer: Trainer) -> None:
        link = self.state_for(trainer)
        if not link.is_on:
            return
        if self._lacks_credentials:
            self._report(trainer, "This recipe hides credentials, so the store's own are used.")
        trainer.control.call_at_end(functools.partial(self._finish, trainer))
        _on_main(trainer, functools.partial(self._fetch, trainer))
        link.goes_on_from = trainer.global_step

    def post_load_callback(self, trainer: Trainer) -> None:
        self.state_for(trainer).goes_on_from = trainer.global_step

    def pre_epoch_callback(self, trainer: Trainer) -> None:
        if self.state_for(trainer).goes_on_from is not None:
            self._request(trainer)

    def post_commit_callback(self, trainer: Trainer, path: Path, step: int, kind: str) -> None:
        link, name = self.state_for(trainer), usual_folder(Path(), kind, step).as_posix()
        link.elsewhere.pop(name, None)
        if Path(path).absolute() != trainer.run_folder / name:
            link.elsewhere[name] = Path(path).absolute()
        if trainer.is_running:
            self._request(trainer)
        else:
            self._finish(trainer, Ending("stopped", None, is_shared=True))

    def _connect(self, trainer: Trainer) -> Synchroniser:
        link = self.state_for(trainer)
        if link.synchroniser is None:
            remote = RemoteRun(self._url, self._options)
            if remote.is_at(trainer.run_folder):
                raise ConfigError("That is the run folder itself. Name another place.")
            report = functools.partial(self._report, trainer)
            link.synchroniser = Synchroniser(trainer.run_folder, remote, report)
        return link.synchroniser

    def _report(self, trainer: Trainer, message: str, level: str = "WARNING") -> None:
        trainer.report(self._signed(message), level)

    def _signed(self, message: str) -> str:
        return f"Mirror {self.url}: {hide_in_text(message, self._url, self._options)}"

    def _fetch(self, trainer: Trainer) -> None:
        may_resume = trainer.config.resume is not False and not trainer.global_step
        copies = None
        try:
            copies = self._retried(trainer, lambda store: store.look(may_resume))
            if copies:
                self._retried(trainer, lambda store: store.fetch(copies))
        except UserError as error:
            raise CheckpointError(self._signed(str(error))) from None
        except Exception as error:  # each store has errors of its own
            if copies and not has_resumable(trainer.run_folder):
                raise CheckpointError(
                    self._signed(
                        f"Cannot fetch the run: {cause_of(error)} Starting afresh would lose it, "
                        "so try again when the store works."
                    )
                ) from None
            self._report(trainer, f"Cannot read it: {cause_of(error)} The run starts without it.")

    def _retried(self, trainer: Trainer, work: Callable[[Synchroniser], T]) -> T:
        for failures in range(1, self.retries + 1):
            try:
                return work(self._connect(trainer))
            except UserError:
                raise
            except Exception as error:
                if failures == 1:
                    self._report(trainer, f"{cause_of(error)} It will be tried again.")
                time.sleep(pause_after(failures))
        return work(self._connect(trainer))

    def _request(self, trainer: Trainer) -> None:
        link, best = self.state_for(trainer), trainer.state.best_step
        if trainer.rank != 0 or not link.is_on:
            return
        if link.copier is None:
            link.copier = Copier(
                functools.partial(self._connect, trainer),
                functools.partial(self._report, trainer),
                self.retries,
            )
        wanted = Wanted(
            trainer.global_step,
            trainer.config.keep_last,
            None if best is None else usual_folder(Path(), "checkpoint", best).as_posix(),
            dict(link.elsewhere),
        )
        # Later saves are void only if training goes on, and not after a load in post-train.
        back_to = link.goes_on_from if trainer.control.is_training else None
        link.goes_on_from = None
        link.copier.request(wanted, back_to)

    def _finish(self, trainer: Trainer, ending: Ending) -> None:
        link = self.state_for(trainer)
        if link.copier is not None or ending.is_shared:  # a run that was refused changes nothing
            self._request(trainer)
        copier, link.copier = link.copier, None

        def close() -> None:
            if copier is not None:
                copier.close(wait=not isinstance(ending.error, KeyboardInterrupt))
            link.synchroniser = None  # it refers to the trainer

        if ending.is_shared:
            _on_main(trainer, close)
        else:
            close()


def _on_main(trainer: Trainer, work: Callable[[], object]) -> None:
    """The others wait in many short meetings, since a transfer may outlast the limit of one."""
    errors: list[BaseException] = []

    def run() -> None:
        try:
            if trainer.rank == 0:
                work()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="callback-trainer-transfer", daemon=True)
    thread.start()
    is_done = False
    while not is_done:
        thread.join(1.0)
        is_done, raised = trainer.gather((not thread.is_alive(), errors))[0]
    if raised:
        raise raised[0]
