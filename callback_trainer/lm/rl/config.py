"""The keys of tasks that learn from rewards. docs/grpo.md explains them."""

import os
from typing import Annotated, Any, ClassVar

from pydantic import (
    BeforeValidator,
    Field,
    FiniteFloat,
    ValidationInfo,
    field_serializer,
    model_validator,
)

from ...config.imports import anchored, import_path_of
from ...config.schema import Count, Positive, Rate
from ...config.settings import as_list, recipe_folder
from ..config import LMConfig
from .rewards import name_of


def _find_rewards(value: Any, info: ValidationInfo) -> list[Any]:
    """Files and folders may be beside the recipe."""

    def found(item: Any) -> Any:
        if hasattr(item, "save_pretrained"):
            raise ValueError("Name a reward model by its folder, so that the trainer can place it.")
        if callable(item):
            return item
        if not isinstance(item, str | os.PathLike) or not item:
            raise ValueError(f"Use a function, file.py:name, or a model's folder, not {item!r}.")
        folder = recipe_folder(info)
        for path in (folder / os.path.expanduser(item), item):
            if os.path.isdir(path):
                return os.path.abspath(path)
        return anchored(str(item), folder)

    return list(map(found, as_list(value)))


class RolloutConfig(LMConfig):
    """The settings of sampling and rewards. `batch_size` counts prompts."""

    reward_funcs: Annotated[list[Any], BeforeValidator(_find_rewards)] = []
    """Functions, their import paths, or reward models by folder or by name on the Hub."""
    reward_weights: list[FiniteFloat] | None = None
    """What each of `reward_funcs` is multiplied by in their sum. By default, 1."""
    num_generations: Annotated[int, Field(ge=2)] = 8
    """Answers to each prompt, which are its group."""
    num_generations_eval: Positive | None = None
    """The same for evaluating and predicting. By default, `num_generations`."""
    max_completion_length: Positive = 512
    """In tokens. A longer answer is cut."""
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    """The logits are divided by it, in sampling and in the loss."""
    top_k: Annotated[Count, BeforeValidator(lambda k: 0 if k is None else k)] = 0
    """Sample from so many of the likeliest tokens. 0 is all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that have this much probability together."""
    num_iterations: Positive = 1
    """Updates that are made on the same answers."""
    mask_truncated_completions: bool = False
    """Leave answers that were cut out of the loss. Their rewards still count in their group."""
    log_completions: bool = True
    """Write a group of answers to completions.jsonl with each log and evaluation."""
    learning_rate: Rate = 1e-6
    """The optimizer's learning rate."""

    fixed_keys: ClassVar[frozenset[str]] = LMConfig.fixed_keys | {"reward_funcs", "num_iterations"}
    neutral_keys: ClassVar[frozenset[str]] = LMConfig.neutral_keys | {"log_completions"}

    @field_serializer("reward_funcs")
    def _name_functions(self, items: list[Any]) -> list[str]:
        return [i if isinstance(i, str) else import_path_of(i) or name_of(i) for i in items]

    @model_validator(mode="after")
    def _one_weight_for_each(self) -> "RolloutConfig":
        weights, functions = self.reward_weights, self.reward_funcs
        if weights is not None and len(weights) != len(functions):
            raise ValueError(
                f"reward_weights has {len(weights)} items, and reward_funcs has {len(functions)}. "
                "Give one weight for each."
            )
        return self

    @model_validator(mode="after")
    def _one_prompt_in_a_sequence(self) -> "RolloutConfig":
        if self.packing or self.join_texts:
            raise ValueError("Prompts are answered one by one. Remove packing and join_texts.")
        return self
