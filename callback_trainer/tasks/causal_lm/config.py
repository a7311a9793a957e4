"""The keys of the `causal-lm` trainer. docs/language-models.md explains them."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator, model_validator

from ...config.schema import Rate, TrainerConfig
from ...config.settings import InputPath, recipe_folder


class CausalLMConfig(TrainerConfig):
    model: str
    train_file: InputPath
    eval_file: InputPath | None = None
    eval_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    max_length: Annotated[int, Field(ge=2)] | None = None
    activation_checkpointing: bool = False
    lean_loss: bool = True
    learning_rate: Rate = 5e-5
    export_at_end: bool = True

    @field_validator("model", mode="before")
    @classmethod
    def _find_folder(cls, name: Any, info: ValidationInfo) -> Any:
        folders = (
            (recipe_folder(info) / Path(name).expanduser(), Path(name))
            if isinstance(name, str | Path)
            else ()
        )
        return next((str(folder.absolute()) for folder in folders if folder.is_dir()), name)

    @model_validator(mode="after")
    def _one_source_of_evaluation(self) -> "CausalLMConfig":
        if self.eval_file and self.eval_share:
            raise ValueError("Set eval_file or eval_share, not both.")
        return self
