"""A copy of the run in another store, from which it goes on when its machine is lost."""

import dataclasses
import functools
import math
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from ...callbacks.base import CHECKED, PerTrainer
from ...checkpoint.errors import CheckpointError
from ...checkpoint.folders import usual_folder
from ...config.credentials import hidden_places, hide, redact, remember
from ...config.errors import ConfigError
from ...config.schema import Count
from ...core.errors import UserError
from ...core.markers import priority
from ...training.control import Ending
from ...training.trainer import Trainer
from .claim import OTHER_RUN_REMEDY, Claim
from .copier import Copier, cause_of, pause_after
from .fetch import Downloader
from .saves import local_folders, without_exports
from .store import RemoteRun, check_url
from .upload import Uploader, Wanted

T = TypeVar("T")


class StoreUnavailable(CheckpointError):
    """The store has failed at every try."""


@dataclasses.dataclass
class MirrorState:
    """What a `Mirror` keeps for one trainer. Only the main process connects and copies."""

    connection: tuple[RemoteRun, Claim] | None = None
    copier: Copier | None = None
    goes_on_from: int | None = None
    """The step at which the run has just started or loaded. The copy may be ahead of it."""
    elsewhere: dict[str, Path] = dataclasses.field(default_factory=dict)
    """Folders that were saved to another destination, by their usual names."""


@dataclass(config=ConfigDict(**CHECKED, hide_input_in_errors=True), eq=False)
class Mirror(PerTrainer[MirrorState]):
    """A callback that copies each saved folder and the run's records to `url`, in the background.

    A run whose folder is empty, or behind the copy, fetches the newest state and goes on from it.
    `train()` fails if the last copy does not arrive.
    """

    url: str | Path
    """Any URL that fsspec knows, such as `s3://bucket/run`. It is for this one run alone."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for fsspec's file system."""
    retries: Count = 3
    """How often to try again at the start and the end. In between there is no limit."""

    def __post_init__(self) -> None:
        self._url, self._options = str(self.url), self.options
        is_mangled = isinstance(self.url, Path) and ":" in self._url.partition("/")[0][2:]
        if not self._url.strip() or is_mangled:  # `Path` turns s3://bucket into s3:/bucket
            raise ConfigError("Mirror needs a URL as text, such as 's3://bucket/run', or a folder.")
        arguments = {"Mirror": {"url": self._url, "options": self._options}}
        if places := hidden_places(arguments):
            raise ConfigError(f"{places[0]} was hidden when it was written down. Give it again.")
        remember(arguments)
        vars(self).update(hide(arguments)["Mirror"])  # the fields appear in `repr` and recipes
        check_url(self._url)

    def new_state(self, trainer: Trainer) -> MirrorState:
        return MirrorState()

    @priority(-math.inf)  # before callbacks that look at the run folder
    def pre_train_callback(self, trainer: Trainer) -> None:
        state = self.state_for(trainer)
        if trainer.control.is_trial:
            return
        trainer.control.call_at_end(functools.partial(self._finish, trainer))
        has_own_state = trainer.gather(bool(without_exports(local_folders(trainer.run_folder))))[0]
        try:
            self._fetch(trainer)
        except StoreUnavailable as error:
            if not has_own_state:
                raise CheckpointError(
                    self._signed(
                        f"Cannot use the store: {error} It may hold this run, and starting afresh "
                        "would lose it. Check the URL, the credentials and that the bucket "
                        "exists, or try again when the store works."
                    )
                ) from None
            self._report(trainer, f"Cannot use the store: {error} The run goes on from its folder.")
        state.goes_on_from = trainer.global_step

    def post_load_callback(self, trainer: Trainer) -> None:
        self.state_for(trainer).goes_on_from = trainer.global_step

    def pre_epoch_callback(self, trainer: Trainer) -> None:
        if self.state_for(trainer).goes_on_from is not None:
            self._request(trainer)

    def post_commit_callback(self, trainer: Trainer, path: Path, step: int, kind: str) -> None:
        state, name = self.state_for(trainer), usual_folder(Path(), kind, step).as_posix()
        state.elsewhere.pop(name, None)
        if Path(path).absolute() != trainer.run_folder / name:
            state.elsewhere[name] = Path(path).absolute()
        if trainer.is_running:
            self._request(trainer)
        else:
            self._finish(trainer, Ending("stopped", None, is_shared=True))

    def _connect(self, trainer: Trainer) -> tuple[Path, RemoteRun, Claim]:
        state, run = self.state_for(trainer), trainer.run_folder
        if state.connection is None:
            remote = RemoteRun(self._url, self._options)
            if remote.is_at(run):
                raise ConfigError("That is the run folder itself. Name another place.")
            state.connection = remote, Claim(run, remote)
        return run, *state.connection

    def _report(self, trainer: Trainer, message: str, level: str = "WARNING") -> None:
        trainer.report(self._signed(message), level)

    def _signed(self, message: str) -> str:
        return redact(f"Mirror {self.url}: {message}")

    def _fetch(self, trainer: Trainer) -> None:
        """All processes go through this, and the main one does each step."""
        is_at_start = not trainer.global_step
        may_resume = is_at_start and trainer.config.resume is not False
        fetcher: Downloader

        def step(work: Callable[[], T]) -> T:
            return _on_main(trainer, lambda: self._retried(trainer, work))

        def look() -> None:
            nonlocal fetcher
            fetcher = Downloader(*self._connect(trainer), functools.partial(self._report, trainer))
            fetcher.check_owner(may_resume, is_at_start)

        step(look)
        with tempfile.TemporaryDirectory() as preview:
            while may_resume and (name := step(lambda: fetcher.next_to_fetch(Path(preview)))):
                try:
                    trainer.check_same_run(Path(preview))
                except CheckpointError as error:
                    cause = str(error).replace(preview, f"its {name}")
                    raise CheckpointError(self._signed(f"{cause} {OTHER_RUN_REMEDY}")) from None
                if step(lambda: fetcher.fetch(name)):
                    break
        step(lambda: fetcher.finish(is_at_start))

    def _retried(self, trainer: Trainer, work: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                return work()
            except UserError as error:
                raise CheckpointError(self._signed(str(error))) from None
            except Exception as error:  # each store has errors of its own
                failures += 1
                if failures > self.retries:
                    raise StoreUnavailable(cause_of(error)) from None
                if failures == 1:
                    self._report(trainer, f"{cause_of(error)} It will be tried again.")
                time.sleep(pause_after(failures))

    def _request(self, trainer: Trainer) -> None:
        state, best = self.state_for(trainer), trainer.state.best_step
        if trainer.rank != 0 or trainer.control.is_trial:
            return
        if state.copier is None:
            report = functools.partial(self._report, trainer)
            connect = functools.cache(lambda: Uploader(*self._connect(trainer), report))
            state.copier = Copier(connect, report, self.retries)
        wanted = Wanted(
            trainer.global_step,
            trainer.config.keep_last,
            None if best is None else usual_folder(Path(), "checkpoint", best).as_posix(),
            dict(state.elsewhere),
        )
        # Later saves are void only if training goes on, and not after a load in post-train.
        back_to = state.goes_on_from if trainer.control.is_training else None
        state.goes_on_from = None
        state.copier.request(wanted, back_to)

    def _finish(self, trainer: Trainer, ending: Ending) -> None:
        state = self.state_for(trainer)
        if state.copier is not None or ending.is_shared:  # a run that was refused changes nothing
            self._request(trainer)
        copier, state.copier = state.copier, None

        def close() -> str | None:
            error = copier and copier.close(wait=not isinstance(ending.error, KeyboardInterrupt))
            state.connection = None
            return cause_of(error) if error else None

        if cause := _on_main(trainer, close) if ending.is_shared else close():
            message = (
                f"The last copy did not arrive: {cause} The run is in {trainer.run_folder} alone. "
                "Keep that folder, and train again there to complete the copy."
            )
            self._report(trainer, message, "ERROR")
            if ending.error is None:  # another error, or a signal's exit code, is not replaced
                raise CheckpointError(self._signed(message))


def _on_main(trainer: Trainer, work: Callable[[], T]) -> T:
    """The main process does the work, and all get its result or its error.

    They wait in many short collectives, since a transfer may outlast the timeout of one.
    """
    outcomes: list[tuple[Any, BaseException | None]] = []

    def run() -> None:
        try:
            outcomes.append((work() if trainer.rank == 0 else None, None))
        except BaseException as error:
            outcomes.append((None, error))

    thread = threading.Thread(target=run, name="callback-trainer-transfer", daemon=True)
    thread.start()
    of_main: list[tuple[Any, BaseException | None]] = []
    while not of_main:
        thread.join(1.0)
        of_main = trainer.gather(list(outcomes))[0]
    result, error = of_main[0]
    if error is not None:
        raise error
    return cast(T, result)
