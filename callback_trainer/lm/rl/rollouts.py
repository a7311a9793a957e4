"""The answers to a batch of prompts: as a batch to learn from, and as numbers for the log."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...data.batches import IGNORED_LABEL
from ...errors import TrainingError
from ..data.token_file import pad_batch
from ..sampling.completion import Completion
from .prompts import Prompt


@dataclass
class Rollouts:
    """Some prompts, a group of answers to each, and their rewards with a row for each prompt."""

    prompts: Sequence[Prompt]
    groups: list[list[Completion]]
    rewards: Mapping[str, Tensor]
    total: Tensor
    """The weighted sum of `rewards`."""

    def batch(self, padding: int, masks_cut: bool) -> dict[str, Tensor]:
        """Each tensor has the shape (prompts, answers, length). Unknown probabilities are NaN."""
        examples, known = [], []
        for prompt, group in zip(self.prompts, self.groups, strict=True):
            for answer in group:
                is_masked = masks_cut and answer.is_cut
                pairs = zip(answer.ids, answer.learnt_by_token(), strict=True)
                labels = [IGNORED_LABEL] * len(prompt.ids)
                labels += [t if learnt and not is_masked else IGNORED_LABEL for t, learnt in pairs]
                examples.append({"input_ids": [*prompt.ids, *answer.ids], "labels": labels})
                before = [math.nan] * len(prompt.ids)
                known.append(torch.tensor(before + answer.log_probabilities_by_token()))
        batch = pad_batch(examples, padding)
        batch["old_log_probabilities"] = torch.nn.utils.rnn.pad_sequence(known, True, math.nan)
        return {key: tensor.unflatten(0, self.total.shape) for key, tensor in batch.items()}

    def measures(self) -> dict[str, Tensor]:
        """What `summary` needs, with a row for each prompt."""

        def of_answers(answer: Completion) -> list[float]:
            learnt = answer.learnt_by_token()
            # The mean surprise at tokens that were sampled elsewhere estimates their entropy.
            pairs = zip(answer.log_probabilities_by_token(), learnt, strict=True)
            entropies = answer.entropies or [-p for p, used in pairs if used and not math.isnan(p)]
            return [sum(learnt), bool(answer.is_cut), sum(entropies), len(entropies)]

        table = torch.tensor([list(map(of_answers, group)) for group in self.groups]).double()
        names = "length", "is_cut", "entropy_sum", "entropy_count"
        found = {f"rewards/{name}/mean": values for name, values in self.rewards.items()}
        return found | {"reward": self.total} | dict(zip(names, table.unbind(2), strict=True))

    def first_group(self) -> list[dict[str, Any]]:
        """A record for each answer to the first prompt."""

        def number(value: Tensor) -> float | None:
            return None if value.isnan() else float(f"{value:.7g}")

        return [
            {"prompt": self.prompts[0].row["prompt"], "completion": answer.content}
            | {"reward": number(self.total[0, n]), "is_cut": answer.is_cut}
            | {"rewards": {name: number(values[0, n]) for name, values in self.rewards.items()}}
            for n, answer in enumerate(self.groups[0])
        ]


def joined(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The `measures` of several batches as one."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.cat([part[name] for part in parts if name in part]) for name in names}


def summary(measures: Mapping[str, Tensor]) -> dict[str, float]:
    """The log's entries, under TRL's names. One that no answer has a value for is left out."""
    rewards = measures["reward"].double()
    judged = rewards[~rewards.isnan()]
    spread = (rewards - rewards.nanmean(1, keepdim=True)).abs().nansum(1)
    is_group = rewards.shape[1] > 1
    found = {
        "reward": rewards.nanmean(),
        "reward_std": judged.std() if len(judged) > 1 else math.nan,
        **{k: v.double().nanmean() for k, v in measures.items() if k.startswith("rewards/")},
        "frac_reward_zero_std": (spread == 0).double().mean() if is_group else math.nan,
        "completions/mean_length": measures["length"].mean(),
        "completions/max_length": measures["length"].max(),
        "completions/clipped_ratio": measures["is_cut"].mean(),
        "entropy": measures["entropy_sum"].sum() / measures["entropy_count"].sum(),
    }
    return {name: float(value) for name, value in found.items() if not math.isnan(value)}


def check_answers(groups: Any, prompts: Sequence[Prompt], count: int, vocabulary: int) -> None:
    """Those that the `sample` stage has returned."""
    if not isinstance(groups, Sequence) or len(groups) != len(prompts):
        raise TrainingError(f"sample() must return a group for each of its {len(prompts)} prompts.")
    for prompt, group in zip(prompts, groups, strict=True):
        is_group = isinstance(group, Sequence) and len(group) == count
        if not (is_group and all(isinstance(answer, Completion) for answer in group)):
            raise TrainingError(
                f"sample() must give {prompt.where} a list of {count} Completion objects, not "
                f"{group!r:.60}."
            )
        for fault in filter(None, (_fault(answer, vocabulary) for answer in group)):
            raise TrainingError(f"sample() gave {prompt.where} an answer {fault}.")


def _fault(answer: Completion, vocabulary: int) -> str | None:
    if not all(0 <= token < vocabulary for token in answer.ids):
        return f"with a token that is not among the model's {vocabulary:,}"
    if len(answer.learnt_by_token()) != len(answer.ids):
        return "whose `learnt` is not as long as its `ids`"
    if len(answer.log_probabilities_by_token()) != len(answer.ids):
        return "whose `log_probabilities` are not as long as its `ids`"
    if any(p is None or math.isinf(p) or p > 1e-3 for p in answer.log_probabilities_by_token()):
        return "whose `log_probabilities` are not all finite numbers of at most 0"
    return None
