"""`trace_callbacks`: what each stage and callback cost, and what each callback changed."""

import collections
import contextlib
import inspect
import json
import os
import sys
import threading
import time
import types
import zlib
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core.binding import Binding
from ..core.handles import change_plan
from ..core.markers import Skip
from ..core.mixin import CallbackMixin
from ..core.stage import Stage
from ..core.table import format_table

Call = Callable[..., Any]


@dataclass
class Tally:
    """What all calls of one stage or one callback have cost and changed."""

    event: str
    callback: str
    """Empty for a stage."""
    calls: int = 0
    seconds: float = 0.0
    own_seconds: float = 0.0
    """Without the stages and callbacks that ran inside it."""
    changes: collections.Counter[str] = field(default_factory=collections.Counter)

    @property
    def name(self) -> str:
        return f"{self.event} {self.callback}".strip()


class Trace:
    """The times of stages and callbacks: tallies of every call, and the latest `max_events`."""

    def __init__(self, max_events: int) -> None:
        self._tallies: dict[Any, Tally] = {}
        self._events: collections.deque[tuple[Tally, float, float, int]] = collections.deque(
            maxlen=max_events
        )
        self._open = threading.local()
        self.start_clock()

    def start_clock(self) -> None:
        self._began = self._latest_return = time.perf_counter()

    @property
    def seconds(self) -> float:
        """From the start of tracing to the end of the latest call."""
        return self._latest_return - self._began

    @property
    def tallies(self) -> list[Tally]:
        """The one that took longest itself comes first."""
        return sorted((t for t in self._tallies.values() if t.calls), key=lambda t: -t.own_seconds)

    def table(self) -> str:
        rows = [
            (
                *(
                    t.event,
                    t.callback,
                    str(t.calls),
                    f"{t.own_seconds * 1e3:.1f}",
                    f"{t.seconds * 1e3:.1f}",
                ),
                ", ".join(f"{change} ({count}x)" for change, count in t.changes.items()),
            )
            for t in self.tallies
        ]
        return format_table(("event", "callback", "calls", "own ms", "total ms", "changes"), rows)

    __str__ = table

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline in the Chrome trace format, which Perfetto opens."""
        events = [
            {"name": tally.name, "cat": "callback" if tally.callback else "stage", "ph": "X"}
            | {"ts": start * 1e6, "dur": seconds * 1e6, "pid": os.getpid(), "tid": thread}
            for tally, start, seconds, thread in list(self._events)
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    @contextlib.contextmanager
    def _timed(self, tally: Tally) -> Iterator[None]:
        inside = vars(self._open).setdefault("seconds_inside", [0.0])
        inside.append(0.0)
        torch = sys.modules.get("torch")  # never imported for this
        start = time.perf_counter()
        try:
            with torch.profiler.record_function(tally.name) if torch else contextlib.nullcontext():
                yield
        except Skip:
            tally.changes["skipped the call"] += bool(tally.callback)
            raise
        finally:
            self._latest_return = time.perf_counter()
            seconds = self._latest_return - start
            tally.seconds += seconds
            tally.own_seconds += seconds - inside.pop()
            inside[-1] += seconds
            self._events.append((tally, start, seconds, threading.get_native_id()))

    def wrap_stage(self, stage: Stage, call: Call) -> Call:
        tally = self._tallies.setdefault(stage.name, Tally(stage.name, ""))

        def traced(*args: Any, **kwargs: Any) -> Any:
            try:
                with self._timed(tally):
                    returned = call(*args, **kwargs)
            finally:
                tally.calls += 1  # with its time, so that a call under way is in neither
            if stage.form.is_async and inspect.iscoroutine(returned):
                return _awaited(returned, lambda: self._timed(tally), lambda result: result)
            return returned

        return traced

    def wrap_callback(self, binding: Binding, function: Call) -> Call:
        callback = binding.callback
        # By source, so that callbacks which are made anew again and again share a row.
        key = callback.event, callback.name, getattr(callback.source, "__code__", None)
        tally = self._tallies.setdefault(key, Tally(callback.event, callback.name))
        result = ["result"] if binding.result else []
        names = [*result, *binding.named]
        targets = result if callback.kind == "post" else names

        @contextlib.contextmanager
        def watched(values: dict[str, Any]) -> Iterator[None]:
            before = {name: _outline(value) for name, value in values.items()}
            with self._timed(tally):
                yield
            tally.changes.update(
                f"changed {n} in place" for n, v in values.items() if _outline(v) != before[n]
            )

        def traced(*args: Any, **kwargs: Any) -> Any:
            tally.calls += 1
            values = dict(zip(names, args[1:], strict=False)) | kwargs
            if callback.kind == "around":
                generator = function(*args, **kwargs)
                follow = _in_async_steps if inspect.isasyncgen(generator) else _in_steps
                return generator and follow(generator, lambda: watched(values))
            with watched(values):
                returned = function(*args, **kwargs)
            if binding.stage.form.is_async and inspect.iscoroutine(returned):
                return _awaited(returned, lambda: watched(values), lambda new: noted(new, values))
            return noted(returned, values)

        def noted(returned: Any, values: dict[str, Any]) -> Any:
            new = returned if len(targets) > 1 and isinstance(returned, tuple) else [returned]
            for name, value in zip(targets, new, strict=False):
                if value is not None and value is not values.get(name):
                    tally.changes[f"replaced {name}"] += 1
            return returned

        return traced


@types.coroutine
def _in_steps(inner: Any, watched: Callable[[], Any]) -> Generator[Any, Any, Any]:
    """The own time of a generator or a coroutine is that in which it is not suspended."""
    resume, value = inner.send, None
    with contextlib.closing(inner):
        while True:
            with watched():
                try:
                    item = resume(value)
                except StopIteration as stop:
                    return stop.value
            try:
                resume, value = inner.send, (yield item)
            except GeneratorExit:
                raise
            except BaseException as error:
                resume, value = inner.throw, error


async def _awaited(coroutine: Any, watched: Callable[[], Any], then: Call) -> Any:
    return then(await _in_steps(coroutine, watched))


async def _in_async_steps(inner: Any, watched: Callable[[], Any]) -> AsyncGenerator[None, Any]:
    step = inner.asend(None)
    async with contextlib.aclosing(inner):
        while True:
            try:
                await _in_steps(step, watched)
            except StopAsyncIteration:
                return
            try:
                step = inner.asend((yield))
            except GeneratorExit:
                raise
            except BaseException as error:
                step = inner.athrow(error)


def _outline(value: Any, depth: int = 4) -> Any:
    """Something that changes when `value` is changed in place, without reading any tensor."""
    if hasattr(value, "is_inference"):
        from .._compat.torch_optim import version_of  # torch is loaded, since this is a tensor

        return id(value), 0 if value.is_inference() else version_of(value)
    if isinstance(value, bytearray) or hasattr(value, "__array_interface__"):
        return zlib.crc32(bytes(value) if isinstance(value, bytearray) else value.tobytes())
    if isinstance(value, str | bytes | int) or not depth:
        return value if isinstance(value, str | bytes | int) else id(value)
    if isinstance(value, Mapping):
        return [(key, _outline(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | collections.deque):
        return [_outline(item, depth - 1) for item in value]
    return id(value), _outline(vars(value), depth - 1) if hasattr(value, "__dict__") else repr(
        value
    )


@contextlib.contextmanager
def trace_callbacks(owner: CallbackMixin, max_events: int = 100_000) -> Iterator[Trace]:
    """Trace the calls that begin inside the block. Outside it, nothing of this remains."""
    trace = Trace(max_events)
    change_plan(owner, lambda plan: replace(plan, probes=(*plan.probes, trace)))
    trace.start_clock()  # after the new plan is compiled, which takes a while
    try:
        yield trace
    finally:
        change_plan(
            owner,
            lambda plan: replace(plan, probes=tuple(p for p in plan.probes if p is not trace)),
        )
