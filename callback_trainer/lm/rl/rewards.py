"""Calling reward functions as TRL does, and checking what they return."""

import asyncio
import concurrent.futures
import copy
import functools
import inspect
import math
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...config.errors import ConfigError
from ...errors import TrainingError
from ..sampling.completion import Completion
from .prompts import Prompt


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


class RewardFunctions:
    """A run's reward functions, by name. The second of one name gets `_2`, and so on."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self.by_name: dict[str, Callable[..., Any]] = {}
        for function in functions:
            name, count = name_of(function), 1
            if not callable(function) or inspect.isclass(function):
                raise ConfigError(f"reward_funcs: {name} is not a function or a callable object.")
            while name in self.by_name:
                count += 1
                name = f"{name_of(function)}_{count}"
            self.by_name[name] = function

    def __call__(
        self,
        prompts: Sequence[Prompt],
        groups: Sequence[Sequence[Completion]],
        known_columns: Iterable[str],
        extras: dict[str, Any],
    ) -> dict[str, Tensor]:
        """Each function's rewards, with a row for each prompt and NaN where it gave `None`."""
        asked = [prompt for prompt, group in zip(prompts, groups, strict=True) for _ in group]
        answers = [answer for group in groups for answer in group]
        names = {*known_columns, *(name for prompt in prompts for name in prompt.row)} - {"prompt"}
        columns = {name: [prompt.row.get(name) for prompt in asked] for name in sorted(names)}
        columns["prompts"] = [prompt.row["prompt"] for prompt in asked]
        columns["completions"] = [answer.content for answer in answers]
        columns["completion_ids"] = [answer.ids for answer in answers]
        # Copies, since a function that changed a row would change it for later epochs.
        results = {
            name: function(**_arguments(name, function, extras | copy.deepcopy(columns)))
            for name, function in self.by_name.items()
        }
        results |= self._awaited({k: v for k, v in results.items() if inspect.isawaitable(v)})
        return {
            name: torch.tensor(_checked(name, result, asked)).view(len(prompts), -1)
            for name, result in results.items()
        }

    def _awaited(self, pending: Mapping[str, Awaitable[Any]]) -> dict[str, Any]:
        async def together() -> list[Any]:
            return await asyncio.gather(*pending.values())

        if not pending:
            return {}
        # In another thread, since this one may have a running loop, as a notebook's has.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            results = thread.submit(self._loop.run_until_complete, together()).result()
        return dict(zip(pending, results, strict=True))

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, since a client's connections belong to the loop that made them."""
        loop = asyncio.new_event_loop()
        weakref.finalize(self, loop.close)
        return loop


def _arguments(name: str, function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those that the function takes."""
    signature = inspect.signature(function)
    taken = offered
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        taken = {key: value for key, value in offered.items() if key in signature.parameters}
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise ConfigError(
            f"The reward function {name} cannot be called: {error}. It can ask for "
            f"{', '.join(offered)}."
        ) from None
    return taken


def _checked(name: str, result: Any, asked: Sequence[Prompt]) -> list[float]:
    """`asked` has the prompt of each answer."""
    result = result.tolist() if hasattr(result, "tolist") else result
    is_listed = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
    values = list(result) if is_listed else []
    if len(values) != len(asked):
        found = f"{len(values)} rewards" if is_listed else f"{result!r:.60}"
        raise TrainingError(
            f"The reward function {name} returned {found} for the {len(asked)} answers of the "
            f"batch that begins with {asked[0].where}. Return a list with an item for each answer."
        )
    for value, prompt in zip(values, asked, strict=True):
        if value is not None and not _is_finite_number(value):
            raise TrainingError(
                f"The reward function {name} returned {value!r:.60} for an answer to "
                f"{prompt.where}. Return a finite number, or None for an answer that it cannot "
                "judge."
            )
    return [math.nan if value is None else float(value) for value in values]


def _is_finite_number(value: Any) -> bool:
    try:
        return abs(value.__float__()) <= torch.finfo(torch.float32).max  # type: ignore[no-any-return]
    except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        return False


def weighted_sum(rewards: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """NaN for an answer that none has judged. A name without a weight counts once."""
    terms = torch.stack([values * weights.get(name, 1.0) for name, values in rewards.items()])
    return terms.nansum(0).masked_fill(terms.isnan().all(0), math.nan)
