"""Running the models of a language task, each in the way that its probes allow."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ..config.errors import ConfigError
from ..data.batches import IGNORED_LABEL
from .config import LMConfig
from .loss.head_outputs import head_outputs
from .loss.hidden_states import inner_model
from .loss.lean import FastPaths, LeanLoss
from .loss.log_probs import Scorer, Traits
from .loss.unpadding import CPU_PASS_COST, GPU_PASS_COST
from .model import predicts_tokens
from .noise import remove_noise
from .probes import Probe, measure, measure_on_batch, own_loss_on_batch


class ModelRunner:
    """Runs the trained model and any other on batches. Each is measured once."""

    def __init__(
        self,
        config: LMConfig,
        probe: Probe,
        sharded: bool,
        on_host: Callable[[Tensor], Tensor],
    ) -> None:
        self.probe, self._sharded, self._on_host = probe, sharded, on_host
        self._is_lean = config.lean_loss and not config.compile
        self._checkpointed = config.activation_checkpointing
        self._traits: weakref.WeakKeyDictionary[nn.Module, Traits | None]
        self._traits = weakref.WeakKeyDictionary()
        self._noiseless: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def prepare(self, model: nn.Module, keeps_dropout: bool) -> None:
        """Measure a model now, if that is still to do, and not in the middle of a step."""

        def run() -> Tensor:
            if predicts_tokens(model):
                return model(**self.probe.inputs, use_cache=False).logits  # type: ignore[no-any-return]
            return head_outputs(model, self.probe.inputs, self._on_host, pass_cost=None)

        if predicts_tokens(model):
            self._traits_of(model)
        if not keeps_dropout and model not in self._noiseless:
            remove_noise(model, self.probe, run)
            self._noiseless.add(model)

    def scorer(
        self,
        model: nn.Module,
        batch: Mapping[str, Any],
        compiled: nn.Module | None = None,
        for_own_loss: bool = False,
    ) -> Scorer:
        """For scoring `batch`. `compiled` is called in place of the model that it wraps."""
        if self._traits_of(model) is None and _has_labels(batch):
            self._traits[model] = measure_on_batch(model, self.probe, batch)
        traits = self._traits[model] or Traits()
        if traits.sees_ahead:
            raise ConfigError(
                f"{type(inner_model(model)).__name__} sees the tokens that it is to predict: "
                "changing a later token changed its logits for an earlier one. Use a causal model. "
                "Some encoders become one with `model_options: {is_decoder: true}`."
            )
        if for_own_loss and traits.own_loss == "unmeasured" and _has_labels(batch):
            traits.own_loss = own_loss_on_batch(model, self.probe, batch)
        called = model if compiled is None else compiled
        return Scorer(called, traits, self._lean(model, traits.paths), self._on_host)

    def takes_one_pass(self, model: nn.Module) -> bool:
        return self._lean(model, (self._traits_of(model) or Traits()).paths).takes_one_pass

    def head_outputs(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        cost = CPU_PASS_COST if self.probe.device.type == "cpu" else GPU_PASS_COST
        in_groups = self._is_lean and not self._sharded
        return head_outputs(model, batch, self._on_host, cost if in_groups else None)

    def _lean(self, model: nn.Module, paths: FastPaths) -> LeanLoss:
        return LeanLoss(model, paths, self.probe.device, self._sharded, self._checkpointed)

    def _traits_of(self, model: nn.Module) -> Traits | None:
        """`None` while a model that cannot run on the probe waits for its first batch."""
        if model not in self._traits:
            self._traits[model] = self._measure(model)
        return self._traits[model]

    def _measure(self, model: nn.Module) -> Traits | None:
        lean = (lambda paths: self._lean(model, paths)) if self._is_lean else None
        try:
            return measure(model, self.probe, lean)
        except Exception:  # a model may need other inputs, or longer ones
            if self._sharded:  # the pass that failed has left FSDP in the middle of its work
                raise
            return None


def _has_labels(batch: Mapping[str, Any]) -> bool:
    return bool((batch["labels"][..., 1:] != IGNORED_LABEL).any())
