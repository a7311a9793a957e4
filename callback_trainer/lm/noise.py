"""Taking dropout and other noise out of a model, for losses that compare two of its passes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..config.errors import ConfigError
from ..randomness import random_state
from .model import transformers
from .probes import Probe, gap


def remove_noise(model: nn.Module, probe: Probe, run: Callable[[], Tensor]) -> None:
    """Make the model give in training what it gives in evaluation. `run` is one pass of it.

    Dropout on LoRA's adapters stays, since the user has asked for that.
    """
    asked_for = {module for name, module in model.named_modules() if "lora_dropout" in name}
    own = [module for module in model.modules() if module not in asked_for]
    for module in own:
        if isinstance(module, nn.Dropout):
            module.p = 0.0

    def in_training() -> Tensor:
        with probe.running(model, training=True):
            for module in asked_for:
                module.eval()
            torch.rand(1, device=probe.device)  # so that noise in both modes does not cancel
            return run()

    with probe.running(model):
        quiet = run()
    noisy = _drawing_modules(own, in_training, probe.device)
    # The others stay in training mode if they can, since it may choose their faster kernels.
    for modules in (noisy, [module for module in own if module not in noisy]):
        for module in modules:
            _keep_in_eval_mode(module)
        if not gap(quiet, in_training()) > probe.rounding(model, quiet):
            return
    raise ConfigError(
        "The model's outputs are random even in evaluation mode, and this task compares two passes "
        "of it. Turn that noise off in model_options, or use another model."
    )


def _drawing_modules(
    modules: list[nn.Module], run: Callable[[], Tensor], device: torch.device
) -> list[nn.Module]:
    """Those that draw random numbers themselves, and not only in their children."""
    running: list[nn.Module] = []
    drawing: dict[nn.Module, None] = {}
    latest = [_generators(device)]

    def note_draws() -> None:
        now = _generators(device)
        if running and now != latest[0]:
            drawing[running[-1]] = None
        latest[0] = now

    def enter(module: nn.Module, args: Any) -> None:
        note_draws()
        running.append(module)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        note_draws()
        running.pop()

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        run()
    return list(drawing)


def _generators(device: torch.device) -> list[Any]:
    """The states of torch's generators, in a form that can be compared."""
    states = random_state(device).values()
    return [state.numpy().tobytes() for state in states if isinstance(state, Tensor)]


def _keep_in_eval_mode(module: nn.Module) -> None:
    """This module alone, whatever `train()` does later. Its children keep their modes."""
    module.register_forward_pre_hook(_leave_training_mode)
    is_layer = isinstance(module, transformers().GradientCheckpointingLayer)
    if is_layer and module.gradient_checkpointing:  # which transformers does only in training mode
        module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)


def _leave_training_mode(module: nn.Module, args: Any) -> None:
    module.training = False
