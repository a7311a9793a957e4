"""The language-model loss, without the work that cannot change it.

Logits are computed only where a label needs them, and rows of unlike length go through the
model in separate groups, each cut to its longest. Lengths come from the host's copy of the
batch, so nothing is read back from the device.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.batches import IGNORED_LABEL

# What one more pass costs, in tokens. A GPU has idle time to fill first, and under FSDP each
# pass gathers every weight again.
_PASS_COST = {"cpu": 48, "sharded": 10**12}
_GPU_PASS_COST = 4096


def is_plain(model: Any, batch: Mapping[str, Any], on_host: Callable[[Tensor], Tensor]) -> bool:
    """Whether the loss is cross-entropy alone, over labels that no padding comes before."""
    if (
        set(batch) != {"input_ids", "attention_mask", "labels"}
        or batch["attention_mask"].dim() != 2
    ):
        return False
    if (
        getattr(model.config, "output_router_logits", False)
        or model.get_output_embeddings() is None
    ):
        return False
    counted = on_host(batch["labels"])[:, 1:] != IGNORED_LABEL
    unbroken = (on_host(batch["attention_mask"]) == 1).cumprod(1).bool()[:, :-1]
    return bool(counted.any() and not (counted & ~unbroken).any())


def group_by_length(lengths: Sequence[int], pass_cost: float) -> list[list[int]]:
    """The groups of rows with the fewest padded tokens, if each pass costs `pass_cost` more."""
    order = sorted((row for row, length in enumerate(lengths) if length), key=lengths.__getitem__)
    best: list[tuple[float, int]] = [(0, 0)]  # for the first n rows: cost, start of the last group
    for end, row in enumerate(order, 1):
        best.append(min((best[s][0] + (end - s) * lengths[row], s) for s in range(end)))
        best[-1] = (best[-1][0] + pass_cost, best[-1][1])
    groups, end = [], len(order)
    while end:
        groups.append(order[best[end][1] : end])
        end = best[end][1]
    return groups


def lean_loss(model: Any, input_ids: Tensor, labels: Tensor, device_kind: str) -> Tensor:
    """For a batch that `is_plain`. `labels` are on the host."""
    counted = labels[:, 1:] != IGNORED_LABEL
    # A causal model's outputs up to the last label depend on nothing after it: no mask is needed.
    lengths = (counted * torch.arange(1, counted.shape[1] + 1)).amax(1).tolist()
    groups = group_by_length(lengths, _PASS_COST.get(device_kind, _GPU_PASS_COST))
    total = sum(_summed_loss(model, input_ids, labels, rows, lengths[rows[-1]]) for rows in groups)
    return total / int(counted.sum())  # type: ignore[return-value]


def _summed_loss(
    model: Any, input_ids: Tensor, labels: Tensor, rows: list[int], length: int
) -> Tensor:
    def on_device(tensor: Tensor) -> Tensor:
        pinned = tensor.pin_memory() if input_ids.is_cuda else tensor
        return pinned.to(input_ids.device, non_blocking=input_ids.is_cuda)

    targets = labels[rows, 1 : length + 1].flatten()
    places = (targets != IGNORED_LABEL).nonzero().flatten()
    targets, places = on_device(targets[places]), on_device(places)
    tokens = input_ids[:, :length].index_select(0, on_device(torch.tensor(rows)))

    def only_labelled(module: Any, args: tuple[Any, ...]) -> Any:
        if args[0].shape[:2] == tokens.shape:
            return args[0].flatten(0, 1).index_select(0, places).unsqueeze(0), *args[1:]

    with model.get_output_embeddings().register_forward_pre_hook(only_labelled):
        logits = model(input_ids=tokens, use_cache=False).logits.flatten(0, 1)
    if len(logits) != len(places):  # the model does not call its head as a module
        logits = logits.index_select(0, places)
    return F.cross_entropy(logits.float(), targets, reduction="sum")
