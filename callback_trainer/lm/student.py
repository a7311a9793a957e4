"""`StudentTrainer`: the base of tasks that compare the model's predictions with a teacher's."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationInfo, field_validator
from torch import Tensor, nn

from ..config.errors import ConfigError
from ..config.settings import recipe_folder
from .config import LMConfig
from .data.tokenizer import load_tokenizer
from .loss.divergence import kl_divergences
from .trainer import LMTrainer


class StudentConfig(LMConfig):
    """The settings of a task with a teacher: those of `LMConfig`, and which model teaches."""

    teacher: str
    """A name on the Hugging Face Hub, or a folder. It must have the model's vocabulary."""
    teacher_options: dict[str, Any] = {}
    """As `model_options`, for the teacher."""

    fixed_keys = LMConfig.fixed_keys | {"teacher", "teacher_options"}

    @field_validator("teacher", mode="before")
    @classmethod
    def _find_teacher(cls, name: Any, info: ValidationInfo) -> Any:
        if isinstance(name, str | os.PathLike) and name:
            for folder in (recipe_folder(info) / os.path.expanduser(name), name):
                if os.path.isdir(folder):
                    return os.path.abspath(folder)
        return name


class _LoadTeacher:
    """Loads the teacher once the trained model is placed, on all processes together."""

    def post_init_callback(self, trainer: "StudentTrainer") -> None:
        config = trainer.config
        as_model = {"model": config.teacher, "model_options": config.teacher_options}
        try:
            theirs = load_tokenizer(config.model_copy(update=as_model)).get_vocab()
        except ConfigError as error:
            raise ConfigError(f"`teacher` must name a model, as `model` does. {error}") from error
        ours = trainer.tokenizer.get_vocab()
        if differing := sorted(ours.items() ^ theirs.items()):
            raise ConfigError(
                f"The teacher {config.teacher} has another vocabulary than the model, so their "
                f"predictions cannot be compared: they differ in the token {differing[0][0]!r}. "
                "Choose a teacher with the same tokenizer, and set no added_tokens. Or train "
                "`causal-lm` on the teacher's answers."
            )
        trainer.teacher = trainer.load_frozen(config.teacher, **config.teacher_options)


class StudentTrainer(LMTrainer):
    """An `LMTrainer` with a frozen `teacher` that has the same vocabulary."""

    config: StudentConfig
    callbacks = [_LoadTeacher]
    keeps_dropout = False
    teacher: nn.Module
    """It is placed or sharded like `model`, and is never trained or saved."""

    def kl_divergences(
        self, batch: Mapping[str, Any], *, reverse: bool = False, temperature: float = 1.0
    ) -> Tensor:
        """KL(teacher, model) where each label is predicted, or with `reverse` KL(model, teacher).

        The result has the shape of `labels`, and is 0 where no label counts. By the lean method,
        neither model's logits are held all at once.
        """
        if not temperature > 0:
            raise ConfigError(f"A temperature must be above 0, not {temperature}.")
        student = self._runner.scorer(self.unwrapped_model, batch, compiled=self.model)
        teacher = self._runner.scorer(self.teacher, batch)
        return kl_divergences(student, teacher, batch, reverse, temperature, self.model_is_sharded)
