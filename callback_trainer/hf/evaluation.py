"""`evaluate` and `predict` with transformers' signatures, on our `eval_step` and `predict_step`."""

import copy
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput
from transformers.utils import can_return_loss

from ..config.errors import ConfigError
from ..core.markers import Skip
from ..metrics.records import plain_values
from ..training.access import examples_in
from ..training.loop.scoring import score
from ..training.setup import build
from .loss import LossMethods
from .predictions import WEIGHTS, EvaluationPass, by_example, logits_in, speed_of


def _as_eval_prediction(trainer: "EvaluationMethods", collected: Any) -> Any:
    """The stage `compute_metrics` gets what transformers gives to the function of that name."""
    if not (isinstance(collected, Mapping) and WEIGHTS in collected):  # a script's own call
        return None
    trainer._pass.finish(collected)
    prediction = trainer._pass.for_metrics(trainer.args.include_for_metrics)
    if prediction is None or not trainer._computes_metrics:
        raise Skip({})
    return prediction


class EvaluationMethods(LossMethods):
    """The part of the transformers-style trainer that evaluates and predicts."""

    callbacks = [("pre-compute-metrics", _as_eval_prediction)]

    preprocess_logits_for_metrics: Callable[..., Any] | None = None
    _metrics_function: Callable[[Any], Any] | None = None
    _computes_metrics = False
    _ignore_keys_in_training: list[str] | None = None
    _pass = EvaluationPass()

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """The loss, the metrics and the speed on `eval_dataset`, which may be a dict of sets."""
        is_due = self.control.serving == "evaluate"
        if is_due and ignore_keys is None:
            ignore_keys = self._ignore_keys_in_training
        metrics: dict[str, float] = {}
        for suffix, loader in self._loaders_for(eval_dataset).items():
            loss_only = None if self._computes_metrics else True
            prefix = metric_key_prefix + suffix
            metrics |= self._timed(loader, "Evaluation", loss_only, ignore_keys, prefix).metrics
        # In metrics.jsonl, which gets the loop's evaluations, `epoch` is a whole number.
        return metrics if is_due else metrics | {"epoch": self.state.epoch}

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
    ) -> Any:
        """The predictions and the labels in the data's order, and the metrics if it has labels."""
        loader = self.get_test_dataloader(test_dataset)  # type: ignore[attr-defined]
        output = self._timed(loader, "Prediction", None, ignore_keys, metric_key_prefix)
        return PredictionOutput(output.predictions, output.label_ids, output.metrics)

    def _loaders_for(self, dataset: Any) -> dict[str, DataLoader[Any]]:
        """By the ending that each set gives to the metrics' prefix."""
        if dataset is None:
            loaders = self.eval_dataloader
        elif isinstance(dataset, str):
            loaders = self.eval_dataloader[dataset]
        else:
            loaders = build.loader_for(self, dataset, "eval")
        if loaders is None:
            raise ConfigError("There is nothing to evaluate. Pass eval_dataset.")
        if isinstance(loaders, Mapping):
            return {f"_{name}": loader for name, loader in loaders.items()}
        return {"": loaders}

    def _timed(
        self, loader: Any, description: str, loss_only: bool | None, ignore_keys: Any, prefix: str
    ) -> Any:
        start = time.perf_counter()
        output = self.evaluation_loop(
            loader,
            description=description,
            prediction_loss_only=loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=prefix,
        )
        steps = math.ceil(output.num_samples / (self.args.eval_batch_size * self.data_size))
        seconds = time.perf_counter() - start
        output.metrics.update(speed_of(prefix, seconds, output.num_samples, steps))
        return output

    def evaluation_loop(
        self,
        dataloader: DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """One pass: of `eval_step` within `evaluate`, and of `predict_step` elsewhere."""
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        outer, own = self._pass, EvaluationPass(prediction_loss_only, ignore_keys, self._padding())
        self._pass = own
        try:
            if self.training or description == "Prediction":
                collected = super().predict(dataloader)
                metrics = dict(self.compute_metrics(collected)) | own.mean_loss()
            else:
                metrics = self._scores(dataloader, metric_key_prefix)
        finally:
            self._pass = outer
        prefix = f"{metric_key_prefix}_"
        named = {prefix + name.removeprefix(prefix): v for name, v in plain_values(metrics).items()}
        found = own.found
        return EvalLoopOutput(found.get("predictions"), found.get("label_ids"), named, own.examples)

    def _scores(self, loader: DataLoader[Any], prefix: str) -> dict[str, Any]:
        """As our `evaluate` would, but that would pass the loader through `create_dataloader`."""
        name = prefix[5:] if prefix.startswith("eval_") else ""
        with torch.no_grad():
            scores = score(self, {name: loader})
        return {key.removeprefix(f"{prefix if name else 'eval'}_"): v for key, v in scores.items()}

    def _padding(self) -> int:
        return EvaluationPass.padding

    # Batches

    def eval_step(self, batch: Any) -> dict[str, Any]:
        columns = self._columns(batch)
        self.collect(**columns)
        return {"loss": columns["losses"][0]} if "losses" in columns else {}

    def predict_step(self, batch: Any) -> Any:
        return self._columns(batch)

    def _columns(self, batch: Any) -> dict[str, Any]:
        loss, logits, labels = self.prediction_step(
            self.model, copy.copy(batch), self._pass.loss_only, ignore_keys=self._pass.ignore_keys
        )
        if logits is not None and self.preprocess_logits_for_metrics is not None:
            logits = self.preprocess_logits_for_metrics(logits, labels)
        inputs = None
        if "inputs" in self.args.include_for_metrics:
            inputs = batch[getattr(self.model, "main_input_name", "input_ids")]
        examples = examples_in(self, batch)
        weight = examples if loss is None else float(self.batch_weight(batch))
        return by_example(
            examples, weight, losses=loss, predictions=logits, label_ids=labels, inputs=inputs
        )

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Any, Any, Any]:
        """The batch's loss, outputs and labels, each of which may be `None`."""
        loss = outputs = labels = None
        if self._has_labels(inputs):
            labels = tuple(inputs[name] for name in self.label_names)
            labels = labels[0] if len(labels) == 1 else labels
        needs_no_labels = not self.label_names and can_return_loss(type(self._base_model))
        if labels is not None or inputs.get("return_loss", needs_no_labels):
            loss = self.loss(inputs).detach().mean()
            outputs, self._outputs = self._outputs, None
        if prediction_loss_only:
            return loss, None, None
        if outputs is None:
            outputs = model(**inputs)
        if ignore_keys is None:
            ignore_keys = getattr(getattr(model, "config", None), "keys_to_ignore_at_inference", [])
        return loss, logits_in(outputs, ignore_keys, has_loss=loss is not None), labels

    # `compute_metrics` is a stage here, and an attribute that scripts assign to in transformers

    def compute_metrics(self, collected: Any) -> dict[str, Any]:
        """Calls the function that was passed under this name."""
        return self._metrics_function(collected) if self._metrics_function else {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "compute_metrics":
            super().__setattr__(name, value)
            return
        self._computes_metrics = value is not None
        # A script that sets it to None for a while puts back what it has read, which is the stage.
        if value is not None and value != self.compute_metrics:
            self._metrics_function = value
