"""Running a model one token at a time, and a probe of the shortcuts that it allows for that."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.batches import to_device
from ..loss.hidden_states import inner_model
from ..probes import Probe, gap

# The name depends on the model, and on the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Shortcuts(NamedTuple):
    """What a model allows in decoding, with the same logits as in a pass over a whole row."""

    cache: bool
    """It reads only each new token, and rows of its cache can be repeated and dropped."""
    padding: bool
    """Prompts of unlike length can be in one batch, padded on the left."""


class Decoder:
    """Some rows that grow by a token at a time. `logits` are those for the next token of each."""

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Sequence[int]],
        shortcuts: Shortcuts,
        device: torch.device,
    ) -> None:
        self._model, self._uses_cache = model, shortcuts.cache
        named = inspect.signature(inner_model(model).forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in named else {}
        self._cache: dict[str, Any] = {}
        width = max(map(len, prompts))
        # The padding is masked, so any ordinary token will do.
        rows = [[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts]
        self._unread = to_device(torch.tensor(rows), device)
        self._mask: Tensor | None = None
        if any(len(prompt) < width for prompt in prompts):
            starts = torch.tensor([[width - len(prompt)] for prompt in prompts])
            self._mask = to_device((torch.arange(width) >= starts).long(), device)
        self.logits = self._run()

    def select(self, rows: Sequence[int]) -> None:
        """Go on with these rows. One that is named several times is repeated."""
        index = to_device(torch.tensor(rows), self._unread.device)
        self.logits, self._unread = self.logits[index], self._unread[index]
        self._mask = None if self._mask is None else self._mask[index]
        for cache in self._cache.values():
            cache.reorder_cache(index)

    def append(self, tokens: Tensor) -> None:
        """Add a token to each row."""
        new = tokens[:, None]
        self._unread = new if self._cache else torch.cat([self._unread, new], 1)
        self._mask = None if self._mask is None else F.pad(self._mask, (0, 1), value=1)
        self.logits = self._run()

    def _run(self) -> Tensor:
        state = {"use_cache": self._uses_cache, **self._cache}
        if self._mask is not None:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -self._unread.shape[1] :]
            state |= {"attention_mask": self._mask, "position_ids": positions}

        # A shard with nothing to sample is sent this call's arguments for its dummy pass. The
        # hook adds the cache only after that, since it is far too large to send for each token.
        def add_state(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | state

        with self._model.register_forward_pre_hook(add_state, with_kwargs=True):
            output = self._model(input_ids=self._unread, use_cache=False, **self._options)
        if self._uses_cache:
            self._cache = {key: value for key, value in output.items() if key in _CACHE_NAMES}
        return output.logits[:, -1]  # type: ignore[no-any-return]


def find_shortcuts(model: Any, probe: Probe) -> Shortcuts:
    """The most shortcuts with which a few steps give the logits of plain passes."""
    one, _, other = probe.inputs["input_ids"].tolist()

    def works(shortcuts: Shortcuts) -> bool:
        prompts = [one[:5], other[: 2 if shortcuts.padding else 5]]
        decoder = Decoder(model, prompts, shortcuts, probe.device)
        for rows, tokens in (([0, 0, 1, 1], one[4:]), ([0, 3], one[:2])):
            decoder.select(rows)
            decoder.append(to_device(torch.tensor(tokens), probe.device))
            prompts = [[*prompts[row], token] for row, token in zip(rows, tokens, strict=True)]
        plain = Shortcuts(cache=False, padding=False)
        expected = torch.cat([Decoder(model, [row], plain, probe.device).logits for row in prompts])
        return gap(expected, decoder.logits) <= probe.rounding(model, expected)

    for shortcuts in (Shortcuts(cache=True, padding=True), Shortcuts(cache=True, padding=False)):
        try:
            with probe.running(model):
                if works(shortcuts):
                    return shortcuts
        except Exception:  # a model may refuse a mask or positions, or have a cache of its own
            if hasattr(model, "unshard"):  # FSDP has been left in the middle of its work
                raise
    return Shortcuts(cache=False, padding=False)
