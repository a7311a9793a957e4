"""`Seq2SeqTrainer`: evaluating and predicting with `generate`."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from ..config.errors import ConfigError
from .trainer import Trainer

_TEACHER_FORCING = ("decoder_input_ids", "decoder_attention_mask")
_PAD_TOKENS = ("pad_token_id", "eos_token_id")


class Seq2SeqTrainer(Trainer):
    """Our trainer behind the interface of transformers' `Seq2SeqTrainer`."""

    _refused_arguments = frozenset()
    _gen_kwargs: dict[str, Any] = {}

    def create_model(self) -> nn.Module | None:
        if not isinstance(self.args, transformers.Seq2SeqTrainingArguments):
            raise ConfigError("Seq2SeqTrainer takes Seq2SeqTrainingArguments as `args`.")
        if self.args.predict_with_generate and self.args.fsdp:
            raise ConfigError(
                "A sharded model cannot generate. Unset predict_with_generate, and generate with "
                "the saved model."
            )
        model: Any = super().create_model()
        if self.args.generation_config is not None:
            model.generation_config = _generation_config(self.args.generation_config)
        return model  # type: ignore[no-any-return]

    def evaluate(  # type: ignore[override]
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: Any,
    ) -> dict[str, float]:
        """`gen_kwargs` go to `generate`."""
        with self._generating_with(gen_kwargs):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(  # type: ignore[override]
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **gen_kwargs: Any,
    ) -> Any:
        """`gen_kwargs` go to `generate`."""
        with self._generating_with(gen_kwargs):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    @contextlib.contextmanager
    def _generating_with(self, options: dict[str, Any]) -> Iterator[None]:
        outer, self._gen_kwargs = self._gen_kwargs, options
        try:
            yield
        finally:
            self._gen_kwargs = outer

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **gen_kwargs: Any,
    ) -> tuple[Any, Any, Any]:
        """With `predict_with_generate`, the outputs are the generated tokens."""
        if prediction_loss_only or not self.args.predict_with_generate:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        labels = inputs.get("labels")
        # Decoder inputs of the labels' shape were made from them; others are a prompt.
        decoder_inputs = inputs.get("decoder_input_ids")
        are_answers = labels is not None and getattr(decoder_inputs, "shape", None) == labels.shape
        hidden = ("labels", *(_TEACHER_FORCING if are_answers else ()))
        prompts = {key: value for key, value in inputs.items() if key not in hidden}
        generator: Any = self.unwrapped_model
        tokens = generator.generate(**prompts, **self._options(gen_kwargs or self._gen_kwargs))
        loss, _, _ = super().prediction_step(model, inputs, prediction_loss_only=True)
        return loss, tokens, labels

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        options = {"num_beams": self.args.generation_num_beams}
        if given.get("max_new_tokens") is None:
            options["max_length"] = self.args.generation_max_length
        merged = [*options.items(), *given.items()]
        return {key: value for key, value in merged if value is not None}

    def _padding(self) -> int:
        """Generated tokens get a token that the tokenizer can decode."""
        if not self.args.predict_with_generate:
            return super()._padding()
        holders = self.tokenizer, self._base_model.generation_config, self._base_model.config
        found = (getattr(each, name, None) for name in _PAD_TOKENS for each in holders)
        return next((token for token in found if isinstance(token, int)), super()._padding())


def _generation_config(given: Any) -> Any:
    """From such an object, a file, a folder or a model's name."""
    if isinstance(given, transformers.GenerationConfig):
        return copy.deepcopy(given)
    if (path := Path(given)).is_file():
        return transformers.GenerationConfig.from_pretrained(path.parent, path.name)
    return transformers.GenerationConfig.from_pretrained(given)
