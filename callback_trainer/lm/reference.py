"""The reference model's log-probabilities, without a second model."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import IGNORED_LABEL

_ADAPTER_WEIGHTS = ("lora_", "modules_to_save", "trainable_tokens")


class ReferenceScores:
    """What the model gave each sequence before it was trained.

    A score is found by its sequence's tokens, so data that has changed since finds none.
    """

    def __init__(self) -> None:
        self.by_key: dict[int, float] = {}

    def look_up(self, keys: Iterable[int]) -> Tensor | None:
        scores = [self.by_key.get(key) for key in keys]
        return None if None in scores else torch.tensor(scores)

    def state_dict(self) -> dict[str, Any]:
        keys, scores = list(self.by_key), list(self.by_key.values())
        return {"keys": torch.tensor(keys, dtype=torch.int64), "scores": torch.tensor(scores)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.by_key = dict(zip(state["keys"].tolist(), state["scores"].tolist(), strict=True))


def sequence_keys(input_ids: Tensor, labels: Tensor) -> list[int]:
    """A number for each sequence, whatever padding follows it. The tensors are on the host."""
    ends = ((labels != IGNORED_LABEL) * torch.arange(1, labels.shape[1] + 1)).amax(1).tolist()
    keys = []
    for both, end in zip(torch.stack([input_ids, labels], 2).numpy(), ends, strict=True):
        digest = hashlib.blake2b(both[:end].tobytes(), digest_size=8).digest()
        keys.append(int.from_bytes(digest, "little", signed=True))
    return keys


def only_new_adapters_train(model: Any) -> bool:
    """Whether switching the adapters off gives the model as it is now, however long it trains."""
    configs = getattr(model, "peft_config", {}).values()
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    return (
        hasattr(model, "disable_adapter")
        # Other starts, such as PiSSA, move a part of the model into the adapters.
        and all(getattr(c, "init_lora_weights", None) in (True, "gaussian") for c in configs)
        and all(any(part in name for part in _ADAPTER_WEIGHTS) for name in trained)
    )


def remove_dropout(model: nn.Module) -> None:
    """The reference has none, so the model's would be noise in each comparison with it."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and name.endswith(("dropout", "layerdrop")):
                setattr(module, name, 0.0)
