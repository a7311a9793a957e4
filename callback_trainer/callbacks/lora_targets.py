"""Which parts of a model take adapters, and which are trained in full."""

from typing import Any

import torch
from torch import Tensor, nn

from callback_trainer import ConfigError


def linear_layers(model: nn.Module) -> list[str]:
    """Those that can take an adapter, without a head that predicts tokens."""
    head, unfit = _token_head(model), set(unfit_layers(model))
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        if module is not head and name not in unfit
    ]


def unfit_layers(model: nn.Module) -> list[str]:
    """The linear layers on which an adapter would fail, or would never be called."""
    unfit = []
    for path, parent in model.named_modules():
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear) and (
                _is_bypassed(parent, name) or not _is_plain(layer)
            ):
                unfit.append(f"{path}.{name}".lstrip("."))
    return unfit


def _is_bypassed(parent: nn.Module, name: str) -> bool:
    """torch's attention and Mamba's mixer give these layers' weights to a fused kernel."""
    is_state_space = hasattr(parent, "A_log") and hasattr(parent, "D")
    is_fused = is_state_space or isinstance(parent, nn.MultiheadAttention)
    return is_fused and name in ("out_proj", "dt_proj")


def _is_plain(layer: nn.Linear) -> bool:
    """Whether it gives one tensor to which an adapter can add. A router may give several."""
    is_quantised = not layer.weight.is_floating_point() or hasattr(layer.weight, "quant_state")
    if type(layer).forward is nn.Linear.forward or is_quantised or layer.weight.element_size() < 2:
        return True
    state = layer.state_dict(keep_vars=True).items()
    empty = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in state}
    rows = torch.empty(3, layer.in_features, dtype=layer.weight.dtype, device="meta")
    try:
        output = torch.func.functional_call(layer, empty, rows)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    return isinstance(output, Tensor) and output.shape == (3, layer.out_features)


def expert_weights(model: nn.Module) -> list[str]:
    """The parameters that stack one matrix for each expert of a mixture."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3 and weight.is_floating_point() and min(weight.shape[1:]) > 1
        if any("experts" in key and count == len(weight) for key, count in _counts(module))
    ]


def _counts(module: nn.Module) -> list[tuple[str, int]]:
    return [(key, value) for key, value in vars(module).items() if isinstance(value, int)]


def task_heads(model: Any) -> list[str]:
    """The layers that sit on a pretrained transformers backbone, unless they predict tokens."""
    children, cls = dict(model.named_children()), type(model)
    is_bare = cls.__module__.startswith("transformers.") and "For" not in cls.__name__
    if is_bare or _token_head(model) is not None or not any(map(_is_backbone, children.values())):
        return []
    heads = [
        layer
        for name, child in children.items()
        if not _is_backbone(child)
        for layer in _layers_in(name, child)
    ]
    # BERT's is inside the backbone, and new if that was saved without one.
    pooler = getattr(getattr(model, "base_model", None), "pooler", None)
    has_pooler = isinstance(pooler, nn.Module) and list(pooler.parameters())
    return [*heads, "pooler"] if heads and has_pooler else heads


def _layers_in(name: str, module: nn.Module) -> list[str]:
    """peft trains a copy of any module that is called, which a list or a dict of them is not."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        children = module.named_children()
        return [layer for key, child in children for layer in _layers_in(f"{name}.{key}", child)]
    return [name] if list(module.parameters()) else []


def _is_backbone(module: nn.Module) -> bool:
    return any(hasattr(part, "base_model_prefix") for part in module.modules())


def _token_head(model: Any) -> Any:
    return getattr(model, "get_output_embeddings", lambda: None)()


def refuse_torch_attention(model: nn.Module) -> None:
    """Such an adapter is never called, or peft adds it to the frozen weights at every call."""
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention) and hasattr(module.out_proj, "lora_A"):
            layer = name.removeprefix("base_model.model.").removesuffix(".base_layer")
            raise ConfigError(
                f"LoRA cannot adapt {layer}: torch's attention layer reads its weights directly. "
                "Take it out of target_modules. To train it in full, name it in "
                "`options: {modules_to_save: [...]}`."
            )


def keep_off_fused_paths(model: nn.Module) -> None:
    """In evaluation, torch's encoder layers give their plain weights to a kernel, unless hooked."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.register_forward_pre_hook(_do_nothing)
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _do_nothing(module: nn.Module, inputs: Any) -> None:
    return None
