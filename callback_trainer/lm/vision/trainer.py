"""`VisionTrainer`: a language trainer whose chats may have images."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...config.errors import ConfigError
from ...core.wrapper import callback_wrapper
from ..data.cells import DataError, column_name
from ..data.corpus import Corpus
from ..data.formats import WITH_IMAGES, Forms, where_is
from ..data.images import IMAGE_MARK, as_images
from ..data.tokenize import Encoded, Example, is_chat, turns_of
from ..data.tokenizer import saved_stop_tokens
from ..loss.log_probs import model_inputs
from ..model import transformers
from ..trainer import LMTrainer
from .collator import ImageCollator
from .encoder import ImageChatEncoder, with_start_token
from .processor import load_processor, saved_processor_settings, vision_settings


class VisionTrainer(LMTrainer):
    """A language trainer that also takes chats with images, if its model does.

    A batch with images has the processor's outputs beside its tokens.
    """

    processor: Any = None
    """The model's processor, once a row has had an image."""

    __lacks_vision = False
    __has_rows_without_images = False

    @callback_wrapper
    def create_processor(self) -> Any:
        """The model's processor. It is then given the trainer's tokenizer and chat template."""
        return load_processor(self.config, self.__settings)

    def create_tokenizer(self) -> Any:
        tokenizer = super().create_tokenizer()
        if self.__settings is not None and self.config.chat_template is None:
            template = saved_processor_settings(self.config).get("chat_template")
            tokenizer.chat_template = template or tokenizer.chat_template
        return tokenizer

    def create_collator(self) -> Callable[[Any], dict[str, Any]]:
        pad = super().create_collator()
        if self.__settings is None:
            return pad
        return ImageCollator(pad, self.processor, self.__image_token)

    def create_model(self) -> Any:
        model = super().create_model()
        self.__lacks_vision = not model_inputs(model, {"pixel_values": None})
        if self.__lacks_vision and self.processor is not None:
            raise ConfigError(
                f"The rows have images, but {type(model).__name__} takes none. Load the model "
                "with AutoModelForImageTextToText."
            )
        return model

    @functools.cached_property
    def __settings(self) -> Any:
        return vision_settings(self.config)

    @property
    def __image_token(self) -> int | None:
        return getattr(self.__settings, "image_token_id", None)

    def _forms(self) -> Forms:
        is_ignored = "images" in map(column_name, self.config.ignore_columns)
        if self.__settings is None or is_ignored:
            return self.row_forms
        return (*self.row_forms, WITH_IMAGES)

    def _auto_class(self) -> str:
        """For text alone, the language model is loaded alone where transformers can do that."""
        if self.__settings is None or self.model_class != LMTrainer.model_class:
            return self.model_class
        is_causal = type(self.__settings) in transformers().MODEL_FOR_CAUSAL_LM_MAPPING
        if is_causal and self.processor is None:
            return self.model_class
        return "AutoModelForImageTextToText"

    def _encode(self, corpus: Corpus, rows: Sequence[Mapping[str, Any]]) -> Encoded:
        if self.__settings is None:
            return super()._encode(corpus, rows)
        reads_images = WITH_IMAGES in self._forms()
        images = [as_images(r.get("images"), where_is(r)) if reads_images else [] for r in rows]
        plain = [row for row, own in zip(rows, images, strict=True) if not own]
        without_images, stops = super()._encode(corpus, plain)
        remaining, examples = iter(without_images), []
        for row, own in zip(rows, images, strict=True):
            if own:
                self.__prepare_for_images(row)
                example, own_stops = self.__encoder.encode(row, own, corpus.store)
                stops |= own_stops
            else:
                example = self.__without_images(row, next(remaining), reads_images)
            self.__check_sharding(row, example)
            examples.append(example)
        return Encoded(examples, stops)

    def __without_images(self, row: Mapping[str, Any], example: Example, could: bool) -> Example:
        asked = [turn for turn in turns_of(row) if turn["role"] != "assistant"]
        if could and any(IMAGE_MARK in turn["content"] for turn in asked):
            raise DataError(
                f"{where_is(row)}: a turn has a place for an image, and the row has no image. Add "
                f"it, or, if {IMAGE_MARK} is just text, set `ignore_columns: [images]`."
            )
        if self.__image_token in example.input_ids:
            token = self.tokenizer.convert_ids_to_tokens(self.__image_token)
            raise DataError(
                f"{where_is(row)}: the row has {token}, which stands for an image, and it has no "
                "image. Give the row as a chat with its image, or take the token out."
            )
        return with_start_token(example, self.tokenizer) if is_chat(row) else example

    def __prepare_for_images(self, row: Mapping[str, Any]) -> None:
        where = where_is(row)
        if "messages" not in row and "completion" not in row:
            raise DataError(f"{where}: images need `messages`, or a `prompt` and a `completion`.")
        if self.config.packing:
            raise DataError(f"{where}: rows with images cannot share a sequence. Remove `packing`.")
        if self.__lacks_vision:
            raise DataError(
                f"{where}: the model was loaded without its vision tower, as the rows before had "
                "no images. Put a row with an image at the start of the data."
            )
        self.uses_chat = True
        if self.processor is None:
            self.processor = self.create_processor()
            self.processor.tokenizer = self.tokenizer
            self.processor.chat_template = self.tokenizer.chat_template

    @functools.cached_property
    def __encoder(self) -> ImageChatEncoder:
        config = self.config
        if not getattr(self.processor, "image_token", None):
            raise ConfigError(
                f"{config.model} has no processor that names a token for images. Save its "
                "processor beside the model, or return one from create_processor."
            )
        stops = {self.tokenizer.eos_token_id, *saved_stop_tokens(config)}
        names = self.tokenizer.convert_ids_to_tokens([t for t in stops if t < len(self.tokenizer)])
        may_omit = config.template_may_omit or ()
        return ImageChatEncoder(self.processor, names, may_omit, config.max_length)

    def __check_sharding(self, row: Mapping[str, Any], example: Example) -> None:
        """A process that leaves the vision tower out would keep the others waiting for it."""
        if example.input_ids and "images" not in example.fields:
            self.__has_rows_without_images = True
        if self.__has_rows_without_images and self.processor is not None and self.model_is_sharded:
            raise DataError(
                f"{where_is(row)}: some rows have images and some have none, but the processes of "
                "a sharded model must all use the same layers. Set `strategy: ddp`, or train on "
                "the two kinds of rows in two runs."
            )
