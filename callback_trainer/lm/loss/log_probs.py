"""What a language model gives a batch's labels: the lean way if it allows that, else the plain."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config.errors import ConfigError
from ...data.batches import IGNORED_LABEL, to_device
from ..model import transformers
from .chunked_ce import Head
from .layout import HostBatch, is_packed, is_padded
from .lean import AtLabels, FastPaths, LeanLoss

OwnLoss = Literal["cross-entropy", "more", "unshifted", "unknown", "unmeasured"]
_TOKEN_KEYS = ("input_ids", "attention_mask", "position_ids")


@dataclasses.dataclass
class Traits:
    """What the probes found out about a language model."""

    sees_ahead: bool = False
    """Whether its logits depend on later tokens."""
    sees_padding: bool = False
    """Whether a row's logits change if padding follows it."""
    own_loss: OwnLoss = "cross-entropy"
    """What the model's `loss` is.

    - `cross-entropy` of each next token.
    - `more` than that, such as a router's loss too.
    - `unshifted`: the cross-entropy of labels that the caller must shift. So is having no loss.
    - `unknown`: it takes shifted labels too, but is not their cross-entropy.
    - `unmeasured`: no task has asked for it yet.
    """
    paths: FastPaths = dataclasses.field(default_factory=FastPaths)


class Scorer:
    """Runs a language model on batches that are padded, packed, or of the user's own making."""

    def __init__(
        self, model: Any, traits: Traits, lean: LeanLoss, on_host: Callable[[Tensor], Tensor]
    ) -> None:
        self._model, self._lean, self._on_host = model, lean, on_host
        self._own_loss, self._may_pad = traits.own_loss, not traits.sees_padding

    def loss(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
        """The model's mean loss, and the cross-entropy alone if the loss holds more than that."""
        if self._own_loss == "unknown":
            raise ConfigError(
                "The model's own loss is not one of the next token, nor plain cross-entropy, so "
                "what it should learn is not known. Write `loss` in a subclass, for example from "
                "log_probabilities(batch)."
            )
        host = self._layout_of(batch)
        if host is not None and (loss := self._lean.mean(host)) is not None:
            return loss, None
        if host is None or host.positions is None:
            return self._plain_loss(batch)
        total: Any = 0
        cross_entropy: Any = 0 if self._own_loss == "more" else None
        for step in self._lean.separate_rows(host, trim=False, pad=self._may_pad):
            loss, alone = self._plain_loss(host.padded(step))
            share = len(step.places) / host.count
            total = total + loss * share
            if alone is not None:
                cross_entropy = cross_entropy + alone * share
        return total, cross_entropy

    def log_probabilities(self, batch: Mapping[str, Any], temperature: float) -> Tensor:
        """In the shape of `labels`: each one's log-probability, and 0 where none counts."""
        batch = model_inputs(self._model, batch) | {"labels": batch["labels"]}
        host, losses = self._layout_of(batch), None
        if host is not None:
            losses = self._lean.per_token(host, temperature)
            if losses is None and host.positions is not None and host.count:
                losses = self._unpacked_losses(host, temperature)
        if losses is None:
            losses = self._plain_losses(flattened(batch), temperature)
        return -losses.view(batch["labels"].shape)

    def at_labels(self, batch: Mapping[str, Any], compute: AtLabels) -> tuple[Tensor, Tensor]:
        """What `compute` gives for all labels, and their flat indices on the host.

        If the model cannot stop before its head, `compute` gets logits and a head that keeps them.
        """
        batch = model_inputs(self._model, batch) | {"labels": batch["labels"]}
        host = self._layout_of(batch)
        if host is not None and (found := self._lean.at_labels(host, compute)):
            return found
        if host is not None and host.positions is not None and host.count:
            passes = self._lean.separate_rows(host, trim=False, pad=self._may_pad)
            logits = torch.cat([self._logits_at(host.padded(p), p.places) for p in passes])
            indices = torch.cat([step.labels for step in passes])
        else:
            counts = self._on_host(batch["labels"]) != IGNORED_LABEL
            counts[..., 0] = False
            indices = counts.flatten().nonzero()[:, 0]
            logits = self._logits_at(flattened(batch), indices - 1)
        return compute(Head(nn.Identity(), None, logits.shape[1]), logits, indices), indices

    def _logits_at(self, batch: Mapping[str, Any], places: Tensor) -> Tensor:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        logits: Tensor = self._model(**inputs, use_cache=False).logits
        # Counted from the end, since prompt tuning puts positions of its own in front.
        logits = logits[:, -batch["labels"].shape[1] :].flatten(0, 1)
        return logits[to_device(places, logits.device)]

    def _layout_of(self, batch: Mapping[str, Any]) -> HostBatch | None:
        """`None` for a batch that must go through the model as it is."""
        packed = is_packed(batch, self._on_host)
        if not (packed or is_padded(batch, self._on_host)):
            return None
        host = HostBatch(batch, self._on_host)
        if not (packed or self._may_pad):
            host.cut_off_padding(self._on_host(batch["attention_mask"]))
        return host

    def _plain_loss(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
        if self._own_loss == "unshifted":
            return self._plain_losses(batch, 1.0).sum() / _count(batch["labels"]), None
        output = self._model(**batch, use_cache=False)
        if self._own_loss == "cross-entropy":
            return output.loss, None
        losses = label_losses(output.logits.detach(), batch["labels"])
        return output.loss, losses.sum() / _count(batch["labels"])

    def _plain_losses(self, batch: Mapping[str, Any], temperature: float) -> Tensor:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        logits = self._model(**inputs, use_cache=False).logits
        return label_losses(logits, batch["labels"], temperature)

    def _unpacked_losses(self, batch: HostBatch, temperature: float) -> Tensor:
        passes, parts = self._lean.separate_rows(batch, trim=False, pad=self._may_pad), []
        for step in passes:
            losses = self._plain_losses(batch.padded(step), temperature)
            parts.append(losses.flatten()[batch.on_device(step.places + 1)])
        return batch.spread(torch.cat(parts), torch.cat([step.labels for step in passes]))


def label_losses(logits: Tensor, labels: Tensor, temperature: float = 1.0) -> Tensor:
    """Each label's cross-entropy under the logits of the position before it."""
    # Counted from the end, since prompt tuning puts positions of its own in front.
    logits = logits[:, -labels.shape[1] : -1].flatten(0, 1).float()
    logits = logits if temperature == 1 else logits / temperature
    losses = F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="none")
    return F.pad(losses.view(len(labels), -1), (1, 0))


def model_inputs(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch without its labels, and without fields that the model's `forward` does not name."""
    # Wrappers, such as those of peft and `compile`, take any keyword.
    inner = (
        module for module in model.modules() if isinstance(module, transformers().PreTrainedModel)
    )
    named = {*inspect.signature(next(inner, model).forward).parameters, *_TOKEN_KEYS}
    return {key: value for key, value in batch.items() if key in named and key != "labels"}


def flattened(batch: Mapping[str, Any]) -> dict[str, Any]:
    """With one axis of sequences, where a batch of pairs has two."""
    leading = batch["input_ids"].shape[:-1]

    def flat(value: Any) -> Any:
        has_them = isinstance(value, Tensor) and value.shape[: len(leading)] == leading
        return value.flatten(0, len(leading) - 1) if has_them else value

    return {key: flat(value) for key, value in batch.items()}


def _count(labels: Tensor) -> Tensor:
    return (labels[:, 1:] != IGNORED_LABEL).sum()
