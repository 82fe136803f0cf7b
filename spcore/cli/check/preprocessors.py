"""Loads a checkpoint's tokenizer and processors, without remote code and without transformers' optional packages."""

from __future__ import annotations

import transformers
from transformers import (
    FeatureExtractionMixin,
    ImageProcessingMixin,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

# In transformers 5.17, the top-level name of this class demands torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

_CROP_SETTINGS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


def load_tokenizer(checkpoint: str) -> PreTrainedTokenizerBase:
    try:
        return transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
    except ImportError:  # its own class wants a package such as sentencepiece, and tokenizer.json serves as well
        return transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)


def load_image_processor(checkpoint: str, *, crops: bool) -> ImageProcessingMixin:
    """Without `crops`, it keeps each image in one piece."""
    image_processor = AutoImageProcessor.from_pretrained(checkpoint, trust_remote_code=False)
    if not crops:
        _turn_crops_off(image_processor)
    return image_processor


def load_feature_extractor(checkpoint: str) -> FeatureExtractionMixin:
    """The part of the checkpoint's processor that takes sound."""
    return transformers.AutoFeatureExtractor.from_pretrained(checkpoint, trust_remote_code=False)


def load_processor(checkpoint: str, config: PreTrainedConfig, *, crops: bool) -> ProcessorMixin:
    """The processor for text with images or sound. Without `crops`, it keeps each image in one piece."""
    try:
        processor = transformers.AutoProcessor.from_pretrained(checkpoint, trust_remote_code=False)
    except ImportError:  # its part for video wants torchvision, and images need neither
        processor = _without_video(transformers.PROCESSOR_MAPPING[type(config)]).from_pretrained(checkpoint)
    if not crops and hasattr(processor, "image_processor"):
        _turn_crops_off(processor.image_processor)
    return processor


def _without_video(processor_class: type[ProcessorMixin]) -> type[ProcessorMixin]:
    """A subclass of the same name that does not load a video processor."""
    parts = [part for part in processor_class.get_attributes() if part != "video_processor"]

    def get_attributes(cls: type) -> list[str]:
        return list(parts)

    return type(processor_class.__name__, (processor_class,), {"get_attributes": classmethod(get_attributes)})


def _turn_crops_off(image_processor: ImageProcessingMixin) -> None:
    """A processor may split one image into seventeen, and a check on a CPU then takes many minutes."""
    for setting in _CROP_SETTINGS:
        if getattr(image_processor, setting, False):
            setattr(image_processor, setting, False)
