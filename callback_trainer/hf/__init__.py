"""Trainers that take the place of transformers' `Trainer` and `Seq2SeqTrainer` in a script."""

from ..config.imports import import_extra

import_extra("transformers", "hf")

from .seq2seq import Seq2SeqTrainer  # noqa: E402
from .trainer import Trainer  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer"]
