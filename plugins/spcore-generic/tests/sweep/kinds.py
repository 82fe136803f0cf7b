"""The kinds of model, and the class that stands for each type, from the tables of transformers' auto classes."""

import functools

from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

KINDS = ("causal", "multimodal", "audio", "seq2seq", "text", "vision", "other")
CAUSAL, MULTIMODAL, AUDIO, SEQ2SEQ, TEXT, VISION, OTHER = KINDS
# A type belongs to the first kind that lists it, and the first task that lists it gives its class. A type with a causal
# LM is checked as that too.
_TASKS = {
    MULTIMODAL: "MULTIMODAL_LM IMAGE_TEXT_TO_TEXT",
    AUDIO: "SPEECH_SEQ_2_SEQ CTC RNNT TDT AUDIO_CLASSIFICATION TEXT_TO_WAVEFORM TEXT_TO_SPECTROGRAM",
    SEQ2SEQ: "SEQ_TO_SEQ_CAUSAL_LM",
    TEXT: "MASKED_LM",
    VISION: "ZERO_SHOT_IMAGE_CLASSIFICATION IMAGE_CLASSIFICATION VIDEO_CLASSIFICATION IMAGE "
    "SEMANTIC_SEGMENTATION BACKBONE",
}


@functools.cache
def classes(kind):
    """The name of the class that is checked, for each type of one kind."""
    if kind == CAUSAL:
        return _table("MODEL_FOR_CAUSAL_LM")
    taken = {name for earlier in KINDS[1 : KINDS.index(kind)] for name in classes(earlier)}
    if kind == OTHER:
        taken |= set(classes(CAUSAL))
        tables = [_table("MODEL")]
    else:
        tables = [_table(f"MODEL_FOR_{task}") for task in _TASKS[kind].split()]
    found = {}
    for table in tables:
        for name, class_name in table.items():
            if name not in taken and not (kind in (VISION, OTHER) and _is_part(name)):
                found.setdefault(name, class_name)
    return dict(sorted(found.items()))


def _table(prefix):
    table = getattr(modeling_auto, f"{prefix}_MAPPING_NAMES", {})
    return {name: classes if isinstance(classes, str) else classes[0] for name, classes in sorted(table.items())}


def _is_part(model_type):
    """Whether the type is only a tower of another, and so is checked inside that."""
    module = model_type_to_module_name(model_type)
    return module != model_type.replace("-", "_") and any(
        word in model_type.removeprefix(module) for word in ("text", "vision", "audio", "encoder", "decoder", "qformer")
    )
