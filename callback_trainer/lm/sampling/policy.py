"""From logits to tokens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...config.errors import ConfigError


@dataclass(frozen=True)
class Policy:
    """How the next token is chosen. A `temperature` of 0 takes the likeliest."""

    temperature: float
    top_k: int
    top_p: float

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise ConfigError(
                "temperature and top_k must be 0 or more, and top_p above 0 and at most 1, not "
                f"{self.temperature}, {self.top_k} and {self.top_p}."
            )

    def draw(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token, chosen by its number from 0 to 1, and its distribution's entropy."""
        scores = logits.float() - logits.amax(1, keepdim=True)
        if self.temperature not in (0, 1):
            scores /= self.temperature
        weights = scores.clamp_(min=-1e4).exp()  # a banned token's -inf would make a NaN below
        total = weights.sum(1)
        entropies = total.log() - scores.mul_(weights).sum(1) / total
        if not self.temperature:
            return logits.argmax(1), entropies
        sums = self._likeliest(weights).cumsum(1)
        # Rounding must not carry a point to the very end, where a token may have no weight.
        ends = sums[:, -1:]
        points = torch.minimum(uniforms[:, None] * ends, ends * (1 - 2**-23))
        tokens = torch.searchsorted(sums, points, right=True)[:, 0]
        return tokens.clamp_(max=logits.shape[1] - 1), entropies

    def _likeliest(self, weights: Tensor) -> Tensor:
        """With no weight on the tokens that `top_k`, and after it `top_p`, leave out."""
        if not self.top_k and self.top_p == 1:
            return weights
        ranked = weights.topk(min(self.top_k or weights.shape[1], weights.shape[1])).values
        lightest = ranked[:, -1:]
        if self.top_p < 1:
            sums = ranked.cumsum(1)
            lightest = ranked.gather(1, (sums < self.top_p * sums[:, -1:]).sum(1, keepdim=True))
        return weights.where(weights >= lightest, 0)
