"""The outputs of a head that judges a whole sequence, such as a reward model's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...config.errors import ConfigError
from ...data.batches import to_device
from .hidden_states import inner_model
from .layout import is_right_padded
from .log_probs import flattened, model_inputs
from .packed_attention import KnownRows
from .unpadding import group_by_length


def head_outputs(
    model: Any,
    batch: Mapping[str, Any],
    on_host: Callable[[Tensor], Tensor],
    pass_cost: float | None,
) -> Tensor:
    """With a `pass_cost`, rows of unlike length go through the model in separate groups."""
    inputs = flattened(model_inputs(model, batch))
    # The model finds a row's last token by its own padding token, and not by the mask.
    padding = inner_model(model).config.get_text_config().pad_token_id
    if padding is not None and "attention_mask" in inputs:
        inputs["input_ids"] = inputs["input_ids"].where(inputs["attention_mask"] != 0, padding)
    mask = None
    if pass_cost is not None and inputs.keys() == {"input_ids", "attention_mask"}:
        mask = on_host(batch["attention_mask"]).flatten(0, -2)
    if pass_cost is None or mask is None or not is_right_padded(mask):
        outputs = _logits(model, inputs)
    else:
        outputs = _in_groups(model, inputs, mask.sum(1).tolist(), pass_cost)
    return outputs.float().view(*batch["input_ids"].shape[:-1], -1)


def _in_groups(
    model: Any, inputs: Mapping[str, Tensor], lengths: list[int], pass_cost: float
) -> Tensor:
    groups, device, parts = group_by_length(lengths, pass_cost), inputs["input_ids"].device, []
    for group in groups:
        rows, longest = to_device(torch.tensor(group), device), max(lengths[row] for row in group)
        with KnownRows().told():
            parts.append(_logits(model, {key: t[rows, :longest] for key, t in inputs.items()}))
    order = torch.tensor([row for group in groups for row in group]).argsort()
    return torch.cat(parts)[to_device(order, device)]


def _logits(model: Any, inputs: Mapping[str, Any]) -> Tensor:
    keeps_cache = getattr(inner_model(model).config.get_text_config(), "use_cache", False)
    logits: Tensor = model(**inputs, **{"use_cache": False} if keeps_cache else {}).logits
    if logits.ndim != 2:
        raise ConfigError(
            f"{type(inner_model(model)).__name__} gives outputs for each token, and not for each "
            "sequence. Load the model with AutoModelForSequenceClassification."
        )
    return logits
