"""`Completion`: one answer to a prompt."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Completion:
    """One answer, as tokens. `first + second` joins the parts of an answer with several turns."""

    ids: list[int]
    """Its tokens, with the one that stopped it."""
    is_cut: bool | None = None
    """Whether a limit on its length ended it. Unset, it was cut unless its last token stops."""
    learnt: bool | list[bool] = True
    """Whether its tokens count in the loss, as a whole or one by one. A tool's should not."""
    log_probabilities: list[float] | None = None
    """For each token, under another policy that sampled it, such as an inference server's."""
    content: Any = None
    """The text or the turns that reward functions get. Unset, they get its decoded tokens."""
    entropies: list[float] = field(default_factory=list, repr=False)
    """Of the distributions that its tokens were drawn from, before `top_k` and `top_p`."""

    def learnt_by_token(self) -> list[bool]:
        """`learnt`, with an item for each token."""
        return [self.learnt] * len(self.ids) if isinstance(self.learnt, bool) else [*self.learnt]

    def log_probabilities_by_token(self) -> list[float]:
        """`log_probabilities`, or NaN for each token if there are none."""
        given = self.log_probabilities
        return [math.nan] * len(self.ids) if given is None else [*given]

    def __add__(self, other: "Completion") -> "Completion":
        joined = None
        if self.log_probabilities is not None or other.log_probabilities is not None:
            joined = self.log_probabilities_by_token() + other.log_probabilities_by_token()
        return Completion(
            [*self.ids, *other.ids],
            is_cut=other.is_cut,
            learnt=self.learnt_by_token() + other.learnt_by_token(),
            log_probabilities=joined,
            entropies=self.entropies + other.entropies,
        )
