"""The part of `check` that loads an export afresh, and compares its outputs with the trainer's."""

import contextlib
import json
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...config.imports import import_extra, import_object
from ...core.markers import priority
from ...export.adapters import ADAPTER_CONFIG
from ...export.read import load_exported_weights
from ...export.tensors import base_model
from ...randomness import preserved_randomness

_LOADING = ("trust_remote_code", "quantization_config", "cache_dir", "local_files_only")
# By its path, as the registry names things, since the toolkit is built on the trainer.
_LOAD_ADAPTERS = "callback_trainer.lm.adapters:load_adapter_export"
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 5e-2


@dataclass
class Sample:
    """One call of a model as it was exported, with what it takes to make that call again."""

    export: Path
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: list[Tensor]
    tolerance: float
    device: torch.device
    load_options: dict[str, Any] | None
    """Those of a model that the trainer loaded by name."""


class SampleRecorder:
    """A callback that calls the model at each export, and stores that `Sample` in a file."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._inputs: Any = None

    @priority(math.inf)
    def around_step_callback(self, trainer: Any, batch: Any) -> Iterator[None]:
        def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._inputs = self._inputs or (args, kwargs)

        model = trainer.unwrapped_model
        if hasattr(base_model(model), "load_options") and "input_ids" in batch:
            # A language task may call only parts of its model.
            note(model, (), {"input_ids": batch["input_ids"].flatten(0, -2)[:1, :64]})
        with model.register_forward_pre_hook(note, with_kwargs=True):
            yield

    @priority(math.inf)
    def around_export_callback(self, trainer: Any) -> Iterator[None]:
        export = yield
        model = trainer.unwrapped_model
        if self._inputs and export and _can_load(export):
            sizes = [weight.element_size() for weight in model.parameters()]
            is_narrow = min(sizes) < 4 or trainer.config.export_dtype in (
                "bfloat16",
                "float16",
            )
            tolerance = _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE
            options = vars(base_model(model)).get("load_options")
            outputs = _outputs(model, self._inputs)
            sample = Sample(export, self._inputs, outputs, tolerance, trainer.device, options)
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                self._file.write_bytes(pickle.dumps(sample))  # a batch may hold anything


def export_problem(file: Path, build: Callable[[], Any]) -> str | None:
    """What is wrong with a sample's export, if anything. `build` makes the untrained model."""
    sample: Sample = pickle.loads(file.read_bytes())  # the rehearsal has just written it
    try:
        outputs = _outputs(_load(sample, build).to(sample.device), sample.inputs)
    except Exception as error:
        return f"the export cannot be loaded and called: {type(error).__name__}: {error}"
    if [each.shape for each in outputs] != [each.shape for each in sample.outputs]:
        return "the export, loaded afresh, gives outputs of other shapes than the trainer's."
    ours, theirs = (
        torch.cat([each.flatten() for each in side]).nan_to_num(0, 0, 0)
        for side in (sample.outputs, outputs)
    )
    gap = float((ours - theirs).norm() / ours.norm().clamp(min=1e-30))
    if gap <= sample.tolerance:
        return None
    return (
        f"the export, loaded afresh, gives outputs that are {gap:.2%} off the trainer's. Look for "
        "state that is not in the model's state_dict(), or a change to the model that its class "
        "and config do not describe."
    )


def _can_load(export: Path) -> bool:
    """Only its own library can load what a model's own `save_pretrained` wrote."""
    return any(export.glob("*.safetensors"))


def _load(sample: Sample, build: Callable[[], Any]) -> Any:
    export, given = sample.export, sample.load_options
    options = {key: value for key, value in (given or {}).items() if key in _LOADING}
    if (export / ADAPTER_CONFIG).exists() and given:
        load = import_object(_LOAD_ADAPTERS)
        return load(str(export), options | {"dtype": given.get("dtype", "auto")})
    if (export / "config.json").exists():
        transformers = import_extra("transformers", "hf")
        names = json.loads((export / "config.json").read_bytes()).get("architectures") or [""]
        if cls := getattr(transformers, names[0], None):
            return cls.from_pretrained(export, **options)
    model = build()
    if base_model(model) is not model and not (export / ADAPTER_CONFIG).exists():
        model = model.unload()
    load_exported_weights(model, export)
    return model


@torch.no_grad()
def _outputs(model: nn.Module, inputs: Any) -> list[Tensor]:
    modes = [(module, module.training) for module in model.modules()]
    device = next(model.parameters()).device
    args, kwargs = inputs
    with preserved_randomness(device):
        torch.manual_seed(0)  # for a model that samples in evaluation too
        result = model.eval()(*args, **kwargs)
    for module, training in modes:  # parents come first
        module.train(training)
    return [tensor.float().cpu() for tensor in _tensors_in(result)]


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = [value["logits"]] if "logits" in value else list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
