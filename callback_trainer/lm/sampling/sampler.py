"""`Sampler`: answers from a language model, each with random numbers of its own."""

import collections
import contextlib
import functools
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...config.errors import ConfigError
from ...data.batches import to_device
from ...errors import TrainingError
from ...randomness import derive_seed
from ..data.tokenizer import stop_tokens
from ..loss.hidden_states import inner_model
from ..loss.lean import steady_length
from ..probes import Probe
from .completion import Completion
from .decoder import Decoder, Shortcuts, find_shortcuts
from .policy import Policy

# Dropping rows copies the cache, so it waits until this share of them has finished.
_SHARE_TO_DROP = 0.1
_NOT_FINITE = (
    "The model's logits are not finite, so no answer can be sampled. Go back to an earlier "
    "checkpoint, and lower learning_rate or set max_grad_norm."
)


class Sampler:
    """Samples from a causal language model, which may have adapters or be sharded.

    Of the model's generation config it takes the stop tokens, and nothing else. It changes no
    global generator and no module's mode. In a language task, use the trainer's `generate`.
    """

    def __init__(
        self, model: Any, tokenizer: Any, device: torch.device, mixed_precision: str = "no"
    ) -> None:
        self._model, self._tokenizer, self._device = model, tokenizer, device
        self._probe = Probe.from_data((), tokenizer, device, mixed_precision)
        self._config = inner_model(model).config.get_text_config()
        longest = getattr(self._config, "max_position_embeddings", None)
        self._longest: int = longest if longest and longest > 0 else sys.maxsize

    @property
    def stop_tokens(self) -> set[int]:
        """The tokenizer's end of text, and the tokens at which the model is set to stop."""
        saved = stop_tokens(getattr(self._model, "generation_config", None))
        return {self._tokenizer.eos_token_id, *saved} - {None}

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        count: int = 1,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seeds: Sequence[object] | None = None,
        stop_tokens: Collection[int] | None = None,
    ) -> list[list[Completion]]:
        """For each prompt, `count` answers. A `temperature` of 0 takes the likeliest tokens.

        An answer's random numbers depend only on its number and on its prompt's seed, which may be
        a number, a text or a tuple of those. The default seed is the prompt itself. An answer is
        also cut where the model's positions end.
        """
        policy = Policy(temperature, top_k, top_p)
        prompts = [list(map(int, prompt)) for prompt in prompts]
        seeds = prompts if seeds is None else seeds
        if not all(prompts) or len(seeds) != len(prompts):
            raise ConfigError("generate() needs at least one token and one seed for each prompt.")
        stops = self.stop_tokens if stop_tokens is None else set(stop_tokens)
        groups = [[Completion([], is_cut=True) for _ in range(count)] for _ in prompts]
        for numbers, limit in self._batches(prompts, max_new_tokens):
            uniforms = [
                _uniforms(seeds[n], answer, limit) for n in numbers for answer in range(count)
            ]
            answers = [answer for n in numbers for answer in groups[n]]
            with self._running():
                decoder = Decoder(
                    self._model, [prompts[n] for n in numbers], self._shortcuts, self._device
                )
                decoder.select([row for row in range(len(numbers)) for _ in range(count)])
                self._extend(answers, decoder, policy, np.stack(uniforms, 1), stops)
        return groups

    @functools.cached_property
    def _shortcuts(self) -> Shortcuts:
        return find_shortcuts(self._model, self._probe)

    def _batches(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int
    ) -> list[tuple[list[int], int]]:
        """The numbers of the prompts that go together, and the most tokens for their answers."""
        # Near these lengths, a long prompt would cut or change the answers to its neighbours.
        room = min(self._longest, steady_length(self._config)) - max_new_tokens
        batches = collections.defaultdict(list)
        for number, prompt in enumerate(prompts):
            mixes = self._shortcuts.padding and len(prompt) <= room
            limit = min(max_new_tokens, self._longest - len(prompt))
            if limit > 0:
                batches[None if mixes else len(prompt), limit].append(number)
        return [(numbers, limit) for (_, limit), numbers in batches.items()]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Autocast keeps the weights that it casts from token to token, but not for training."""
        kind = self._device.type
        with self._probe.running(self._model):
            dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
            try:
                with torch.autocast(kind, dtype, enabled, cache_enabled=True):
                    yield
            finally:
                torch.clear_autocast_cache()

    def _extend(
        self,
        answers: list[Completion],
        decoder: Decoder,
        policy: Policy,
        uniforms: Any,
        stops: Collection[int],
    ) -> None:
        """`answers` has an item for each row of `decoder`, and `uniforms` a row for each step."""
        columns = list(range(len(answers)))
        for step, numbers in enumerate(uniforms, 1):
            numbers = to_device(torch.from_numpy(numbers[columns]), self._device)
            tokens, entropies = policy.draw(decoder.logits, numbers)
            if policy.temperature and entropies.isnan().any():
                raise TrainingError(_NOT_FINITE)
            for column, token, entropy in zip(
                columns, tokens.tolist(), entropies.tolist(), strict=True
            ):
                answer = answers[column]
                if answer.is_cut:  # it has not stopped yet
                    answer.ids.append(token)
                    answer.entropies.append(entropy)
                    answer.is_cut = token not in stops
            unfinished = [row for row, column in enumerate(columns) if answers[column].is_cut]
            if not unfinished or step == len(uniforms):
                return
            if len(unfinished) <= (1 - _SHARE_TO_DROP) * len(columns):
                decoder.select(unfinished)
                columns, tokens = [columns[row] for row in unfinished], tokens[unfinished]
            decoder.append(tokens)


def _uniforms(seed: object, answer: int, count: int) -> Any:
    return np.random.default_rng([derive_seed(seed), answer]).random(count, np.float32)
