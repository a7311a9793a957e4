"""`PrecisionChecker`: a record of every tensor that passes through a model."""

import contextlib
import fnmatch
import math
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from ..config.errors import ConfigError
from ..config.run_files import fresh_name
from ..core.errors import UserError, suggest
from ..core.markers import priority
from ..distributed.dtensor import local
from .observers import Observer, Site
from .options import CheckerOptions
from .records import Record, RecordWriter


class NonFiniteError(UserError):
    """With `stop_on_nonfinite`, the first NaN or Inf. The message names the module that made it."""


class PrecisionChecker:
    """Records the tensors that pass through a model, to find a NaN or a divergence.

    Options are keywords, or one string such as `"level=1,format=md5"`. Without a trainer, use
    `with PrecisionChecker(model, ...) as checker:`, and call `checker.step()` after each update.
    """

    def __init__(
        self, model: nn.Module | str | None = None, text: str = "", /, **options: Any
    ) -> None:
        model, text = (None, model) if isinstance(model, str) else (model, text)
        self._model = options.pop("model", model)
        self.options = CheckerOptions.parse(text, options)
        self.path = self.options.path
        self._observer = Observer(self._record)
        self._writer: RecordWriter | None = None
        self._trainer: Any = lambda: None
        self._update = self._micro_batch = 0
        self._block = contextlib.ExitStack()

    # Without a trainer

    def __enter__(self) -> "PrecisionChecker":
        if self._writer is None:
            fresh = Path(f"precision-{fresh_name()}")
            self._start(self.options.path or fresh, dist.get_rank() if dist.is_initialized() else 0)
        self._block.enter_context(self._watching(self._model, self._update + 1))
        return self

    def step(self) -> None:
        """What follows belongs to the next update."""
        self._block.close()
        self._block.enter_context(self._watching(self._model, self._update + 1))

    def __exit__(self, *exception: object) -> None:
        self._block.close()

    # As a callback

    def pre_train_callback(self, trainer: Any) -> None:
        if trainer.config.compile:
            raise ConfigError(
                "The precision checker cannot see into a compiled model. Set compile=false."
            )

    @priority(math.inf)
    def around_step_callback(self, trainer: Any) -> Iterator[None]:
        if self._trainer() is not trainer:
            self._trainer = weakref.ref(trainer)
            chosen = None if trainer.control.is_trial else self.options.path
            self._start(chosen or trainer.run_folder / "precision", trainer.rank)
        nested = bool(self._observer.names)  # an override has split its batch
        with (
            contextlib.nullcontext()
            if nested
            else self._watching(trainer.model, trainer.current_update)
        ):
            yield

    @priority(-math.inf)
    def pre_optimizer_step_callback(self, trainer: Any) -> None:
        self._observer.paused = True

    def _start(self, path: Path, rank: int) -> None:
        self.path = path
        self._writer, self._update = RecordWriter(self.path, rank, self.options), 0

    @contextlib.contextmanager
    def _watching(self, model: nn.Module | None, update: int) -> Iterator[None]:
        assert self._writer is not None
        observer = self._observer
        self._micro_batch = self._micro_batch + 1 if update == self._update else 0
        self._update = update
        with contextlib.ExitStack() as cleanup:
            if self.options.covers(update):
                cleanup.callback(self._writer.close)
                cleanup.callback(observer.detach)
                observer.restart_counts()
                observer.paused = False
                if model is None:
                    observer.attach_to_whatever_runs()
                else:
                    observer.attach(model)
                    self._refuse_idle_patterns(list(observer.names.values()))
                if self.options.level == "function":
                    cleanup.enter_context(observer)
            yield

    def _refuse_idle_patterns(self, names: list[str]) -> None:
        for pattern in self.options.modules:
            if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
                raise ConfigError(f"No module matches {pattern!r}. {suggest(pattern, names)}")

    def _record(self, place: Site, tensor: Tensor) -> None:
        assert self._writer is not None
        wanted = any(fnmatch.fnmatchcase(place.module, pattern) for pattern in self.options.modules)
        if not wanted or tensor.is_meta or tensor.is_nested:
            return
        label = {"update": self._update, "micro_batch": self._micro_batch, **place._asdict()}
        del label["module"]
        dtype = str(tensor.dtype).removeprefix("torch.")
        record = self._writer.write(label, dtype, list(tensor.shape), _as_array(tensor))
        # Infinity goes into modules and comes out of operators on purpose, in attention masks.
        inf_is_wrong = not place.slot.startswith("input") and ":" not in place.name
        if self.options.stop_on_nonfinite and (record["nan"] or (record["inf"] and inf_is_wrong)):
            raise NonFiniteError(self._blame(place, record))

    def _blame(self, place: Site, record: Record) -> str:
        if place.slot.startswith("input"):
            callers = [name for name, _, _ in self._observer.running[:-1]]
            cause = (
                f"Module {callers[-1]} made it between its submodules"
                if callers
                else "It is in the batch"
            )
        elif place.slot.startswith("grad_output"):
            cause = f"The backward pass of the code that follows {place.module} made it"
        else:
            cause = (
                f"Module {place.module} made it"
                if place.module
                else "Code outside the model made it"
            )
        return (
            f"The first value that is not finite is in {place.slot} of {place.name} "
            f"({record['nan']} NaN, {record['inf']} Inf), in update {record['update']}, "
            f"micro-batch {record['micro_batch']}, on rank {record['rank']}. "
            f"{cause}."
        )


def _as_array(tensor: Any) -> NDArray[Any]:
    tensor = local(tensor).detach().cpu()
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bf16
        tensor = tensor.float()
    array: NDArray[Any] = tensor.numpy(force=True)
    return array
