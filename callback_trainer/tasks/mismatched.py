"""Each prompt with the answer to another, from which `kto` estimates its KL divergence."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from callback_trainer.lm import IGNORED_LABEL, Example, pad_pairs

OTHER_ANSWER = "other_answer"
"""The field of an example that holds another's answer: a row of tokens, and one of labels."""


def with_other_answers(examples: Sequence[Example]) -> list[Example]:
    """Each gets the next answer to another prompt, or its own if there is no other prompt.

    This is fixed before any batch is made, so that no batch size or order can change it.
    """
    starts = [_answer_start(example.labels) for example in examples]
    prompts = [example.input_ids[:start] for example, start in zip(examples, starts, strict=True)]
    found = []
    for own, example in enumerate(examples):
        following = (n % len(examples) for n in range(own + 1, own + len(examples)))
        other = next((n for n in following if prompts[n] != prompts[own] and prompts[n]), own)
        answer = np.array(examples[other][:2], np.int32)[:, starts[other] :]
        found.append(example.with_fields({OTHER_ANSWER: answer}))
    return found


def pad_with_mismatched(
    examples: Sequence[Mapping[str, Any]], pad: Callable[..., dict[str, Any]], max_length: int
) -> dict[str, Any]:
    """A batch of pairs: each example, and its prompt with the other answer."""
    batch = pad_pairs([(example, _mismatched(example, max_length)) for example in examples], pad)
    del batch[OTHER_ANSWER]
    return batch


def _mismatched(example: Mapping[str, Any], max_length: int) -> dict[str, Any]:
    start = _answer_start(example["labels"].tolist())
    prompt = torch.stack([example["input_ids"], example["labels"]])[:, :start]
    ids, labels = torch.cat([prompt, torch.from_numpy(example[OTHER_ANSWER])], 1)[:, :max_length]
    return {**example, "input_ids": ids, "labels": labels}


def _answer_start(labels: Sequence[int]) -> int:
    """Nothing predicts the first token, so that always counts as prompt."""
    return next((n for n, label in enumerate(labels) if n and label != IGNORED_LABEL), 0)
