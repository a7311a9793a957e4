"""What the files of a vision-language model say, and its processor."""

import functools
from typing import Any

from ..adapters import base_of
from ..config import LMConfig
from ..model import explained, hub_options, transformers


def vision_settings(config: LMConfig) -> Any:
    """The config of the model if it is a decoder that takes images, or else `None`."""
    try:
        name, options = base_of(config.model, hub_options(config))
        settings = transformers().AutoConfig.from_pretrained(name, **options)
    except (OSError, ValueError):  # beside a model that is passed in, a tokenizer's files will do
        return None
    takes_images = type(settings) in transformers().MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return settings if takes_images and not settings.is_encoder_decoder else None


def saved_processor_settings(config: LMConfig) -> dict[str, Any]:
    """With its `chat_template`, which the tokenizer beside it may lack."""
    with explained(config):
        read = transformers().ProcessorMixin.get_processor_dict
        return dict(read(config.model, **hub_options(config))[0])


def load_processor(config: LMConfig, settings: Any) -> Any:
    """Without torchvision no part for videos can load, so that part is then left out."""
    library, options = transformers(), hub_options(config)
    with explained(config):
        cls = library.PROCESSOR_MAPPING.get(type(settings), None)
        has_video = cls is not None and "video_processor" in cls.get_attributes()
        if not has_video or library.utils.is_torchvision_available():
            return library.AutoProcessor.from_pretrained(config.model, **options)
        processor = _without_video(cls).from_pretrained(config.model, **options)
    processor.video_settings = saved_processor_settings(config).get("video_processor")
    return processor


@functools.cache
def _without_video(cls: Any) -> Any:
    class ForImages(cls):  # type: ignore[misc]
        """A processor without its part for videos. It is saved as the whole one."""

        video_settings: dict[str, Any] | None = None

        @classmethod
        def get_attributes(_) -> list[str]:
            return [name for name in cls.get_attributes() if name != "video_processor"]

        def to_dict(self) -> dict[str, Any]:
            video = {"video_processor": self.video_settings} if self.video_settings else {}
            return {**super().to_dict(), **video}

        def __reduce__(self) -> tuple[Any, ...]:
            """A loader's worker may have to make this class for itself."""
            return _blank_processor, (cls,), vars(self)

    ForImages.__name__ = cls.__name__
    return ForImages


def _blank_processor(cls: Any) -> Any:
    return object.__new__(_without_video(cls))
