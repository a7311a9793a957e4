"""Tokens that a language model must learn, and that adapters on its layers cannot teach it."""

from typing import Any

import torch
from torch import Tensor

_ALIKE = 0.1
"""Rows that differ by less than this share of a usual row's length were never trained apart."""
_SAMPLE = 256


@torch.no_grad()
def untrained_tokens(model: Any, trainer: Any) -> list[int]:
    """Those special tokens of the run whose rows are zero, or the same as another special one's.

    Base models reserve such tokens for chats. With frozen rows, the model can neither tell them
    apart nor say one of them more often than the others.
    """
    tokenizer, embedding = trainer.tokenizer, model.get_input_embeddings()
    special = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    template, named = str(tokenizer.chat_template or ""), trainer.config.added_tokens
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    used = {token for text, token in special.items() if text in template or text in named}
    used |= {stops} if isinstance(stops, int) else set(stops or ())
    untrained: set[int] = set()
    for layer in filter(None, (embedding, model.get_output_embeddings())):
        size = len(layer.weight)
        ours = sorted(token for token in used if 0 <= token < size)
        others = sorted({*ours, *(token for token in special.values() if token < size)})
        if not ours or not layer.weight.is_floating_point() or layer.weight.is_meta:
            continue
        rows = _rows(layer.weight, ours)
        distances = torch.cdist(rows, _rows(layer.weight, others))
        # In the place of a row's distance to itself stands its distance to zero.
        distances[range(len(ours)), [others.index(token) for token in ours]] = rows.norm(dim=1)
        sample = _rows(layer.weight, list(range(0, size, max(1, size // _SAMPLE))))
        is_alike = distances.amin(1) < _ALIKE * sample.norm(dim=1).median()
        found = {token for token, alike in zip(ours, is_alike.tolist(), strict=True) if alike}
        # The embedding of the padding token is zero by design.
        padding = getattr(embedding, "padding_idx", None)
        untrained |= found - {padding} if layer.weight is embedding.weight else found
    return sorted(untrained)


def _rows(weight: Any, tokens: list[int]) -> Tensor:
    # Before it is sharded, a weight may still be in its file, where indexing would load it whole.
    values: Tensor = weight.read() if hasattr(weight, "read") else weight
    return values[tokens].float().cpu()
