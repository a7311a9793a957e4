"""Errors in a run."""

from .core.errors import UserError


class TrainingError(UserError):
    """Training cannot go on, for a reason that the message explains."""


class Diverged(TrainingError):
    """The weights, or many gradients in a row, are not finite."""
