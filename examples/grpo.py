"""The reward of grpo.yaml, and a callback that scores the model before it is trained."""

import re


def correct(completions, result, **columns):
    """1 if the last number of the answer is the row's `result`."""
    numbers = [re.findall(r"\d+", turns[-1]["content"]) for turns in completions]
    return [found[-1:] == [str(right)] for found, right in zip(numbers, result, strict=True)]


def evaluate_first(trainer):
    if trainer.global_step == 0:
        trainer.control.should_evaluate = True
