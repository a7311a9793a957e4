"""Splitting layers over a tensor group by the model's own plan. Import this module late."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from ...config.errors import ConfigError

_OWN_PLAN = "Override parallelize(model, mesh), or leave tensor_parallel out."
_WHOLE_IN_AND_OUT: dict[str, Callable[[], ParallelStyle]] = {
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "colwise_rep": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    "rowwise_rep": lambda: RowwiseParallel(input_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
}
"""Styles that the neighbouring layers do not notice, so that a layer may do without."""
_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    # A norm over each head: every rank has the weight, and a part of the sum in its gradient.
    "replicated_with_grad_allreduce": lambda: SequenceParallel(
        sequence_dim=0, use_local_output=True
    ),
    **_WHOLE_IN_AND_OUT,
}


def split_by_own_plan(model: nn.Module, mesh: Any) -> None:
    """Follows `tp_plan`, which maps patterns of module names to transformers' names of styles."""
    owner = next((module for module in model.modules() if _has_plan(module)), None)
    if owner is None:
        raise ConfigError(f"{type(model).__name__} has no tp_plan to split it by. {_OWN_PLAN}")
    plan: Any = owner.tp_plan
    _check_heads(owner, plan, mesh.size())
    uses = collections.Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    # A language model's loss takes the head's weight whole, to avoid making all the logits.
    head = getattr(owner, "get_output_embeddings", lambda: None)()
    for name, _ in owner.named_parameters():
        if _generic(name).replace(".base_layer", "") in plan:  # also under an adapter
            raise ConfigError(f"The tp_plan splits the bare parameter {name}. {_OWN_PLAN}")
    for name, module in list(owner.named_modules()):
        if (style := plan.get(name, plan.get(_generic(name)))) is None:
            continue
        if style not in _STYLES:
            raise ConfigError(f"The tp_plan's style {style!r} for {name} is not known. {_OWN_PLAN}")
        is_tied = any(uses[id(p)] > 1 for p in module.parameters())
        stays_whole = is_tied or module is head or not _splits_evenly(module, style, mesh)
        if not (stays_whole and style in _WHOLE_IN_AND_OUT):
            _split(name, module, style, mesh)


def _has_plan(module: nn.Module) -> bool:
    # Not through `__getattr__`, by which a peft wrapper shows the plan of the model inside it.
    return (hasattr(type(module), "tp_plan") or "tp_plan" in vars(module)) and bool(module.tp_plan)


def _generic(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _check_heads(model: nn.Module, plan: dict[str, str], size: int) -> None:
    config: Any = getattr(model, "config", None)
    splits_heads = any(style == "colwise" and "att" in name for name, style in plan.items())
    if not (splits_heads and hasattr(config, "get_text_config")):
        return
    for key in ("num_attention_heads", "num_key_value_heads"):
        heads = getattr(config.get_text_config(), key, None)
        if isinstance(heads, int) and heads % size:
            raise ConfigError(
                f"tensor_parallel is {size}, which does not divide the model's {key} ({heads}). "
                "Choose a size that does."
            )


def _splits_evenly(module: nn.Module, style: str, mesh: Any) -> bool:
    layer = getattr(module, "base_layer", module)
    if type(layer).forward not in (nn.Linear.forward, nn.Embedding.forward):
        return False  # its own arithmetic would get tensors that are split
    weight: Any = layer.weight
    return not weight.shape[1 if style.startswith("rowwise") else 0] % mesh.size()


def _split(name: str, module: Any, style: str, mesh: Any) -> None:
    layers = [module]
    if hasattr(module, "base_layer"):
        if not getattr(module, "lora_A", None) or getattr(module, "lora_variant", None):
            raise ConfigError(f"{name} has an adapter other than plain LoRA. {_OWN_PLAN}")
        # Of LoRA's two matrices, the one that touches the split side is split.
        adapters = module.lora_B if style.startswith("colwise") else module.lora_A
        layers = [module.base_layer, *adapters.values()]
    if style in ("colwise", "rowwise") and not _splits_evenly(module, style, mesh):
        raise ConfigError(
            f"{name} is no nn.Linear that splits evenly into {mesh.size()} parts. Choose another "
            "tensor_parallel, or override parallelize(model, mesh)."
        )
    for layer in layers:
        parallelize_module(layer, mesh, _STYLES[style](), src_data_rank=None)


@contextlib.contextmanager
def checking_the_split(model: nn.Module) -> Iterator[None]:
    """torch's styles make new parameters, which forget being tied and may forget being frozen."""
    before = dict(model.named_parameters(remove_duplicate=False))
    yield
    after = dict(model.named_parameters(remove_duplicate=False))
    if not any(isinstance(parameter, DTensor) for parameter in after.values()):
        raise ConfigError(
            "parallelize(model, mesh) split no layer, so tensor_parallel would only repeat work. "
            "Check the names in the plan, and change the model in place."
        )
    if before.keys() != after.keys():
        raise ConfigError("parallelize(model, mesh) must keep the names of the parameters.")
    first_names: dict[int, str] = {}
    for name, old in before.items():
        after[name].requires_grad_(old.requires_grad)
        if after[first := first_names.setdefault(id(old), name)] is not after[name]:
            raise ConfigError(
                f"parallelize(model, mesh) has untied {name} from {first}. Leave both whole, or "
                "tie them again there."
            )
