"""Batches with images, which are loaded only here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.cells import DataError

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
"""The names under which processors tell the tokens of images from the others."""


class ImageCollator:
    """Pads examples with `pad`, and adds what the processor makes of their images.

    `image_token` is the token that the model replaces with an image's features, if it has one.
    There is no `processor` if the data had no image when the run began.
    """

    def __init__(
        self, pad: Callable[[Any], dict[str, Any]], processor: Any, image_token: int | None
    ) -> None:
        self._pad, self.processor, self._image_token = pad, processor, image_token

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        batch = self._pad(examples)
        images = [example["images"] for example in examples if example.get("images")]
        inputs = self._process(images) if images else {}
        ids, alone = batch["input_ids"], inputs.pop("input_ids", torch.empty(0, 0))
        if self._image_tokens(ids) != self._image_tokens(alone):
            raise DataError(
                "The image tokens of a batch do not match its images. A stage that changes "
                "examples must keep those tokens, and the `fields` that name the images."
            )
        inputs.pop("attention_mask", None)
        for key in inputs.keys() & TOKEN_TYPES:
            inputs[key] = torch.tensor(self.processor.create_mm_token_type_ids(ids))
        return batch | inputs

    def _process(self, images: list[Any]) -> dict[str, Any]:
        """With texts of nothing but the images' places, since the examples have their tokens."""
        if self.processor is None:
            raise DataError(
                f"{images[0][0].where}: the run began without images, as the start of the stream "
                "has none. Put a row with an image first."
            )
        texts = [self.processor.image_token * len(row) for row in images]
        pictures = [[image.load() for image in row] for row in images]
        return dict(self.processor(text=texts, images=pictures, padding=True, return_tensors="pt"))

    def _image_tokens(self, ids: Tensor) -> list[int]:
        """How many there are in each row that has any."""
        if self._image_token is None:
            return []
        return [count for count in (ids == self._image_token).sum(1).tolist() if count]
