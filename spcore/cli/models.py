"""Turns the MODEL argument into a config and a model."""

from __future__ import annotations

import copy
import difflib
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from spcore.cli.options import MIN_CHECK_LENGTH
from spcore.cli.output import explained
from spcore.errors import SpcoreError
from spcore.model.patching.arguments import parameter_names
from spcore.testing.examples import (
    build_model,
    enlarge_weights,
    example_batch,
    example_config,
    installed_example,
    seeded,
)
from spcore.testing.shrink import shrink_config
from spcore.testing.speech import is_speech_model

MAX_CAPTION_LENGTH = 1 << 16  # far more than the positions of any model that takes captions

# The auto classes to try for a config that names no class, in order, each with its table of the configs that it knows.
_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForCTC": "MODEL_FOR_CTC_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    """All that is needed to build the model that the user named.

    Attributes:
        name: The MODEL argument.
        config: The model's config.
        model_class: A name exported by transformers.
        reference: The attention implementation that gives the stock model's true results, if not its default.
        checkpoint: The folder or hub name that has the weights. None for a tiny model, whose weights are random and
            the same in every process.
    """

    name: str
    config: PreTrainedConfig
    model_class: str
    reference: str | None
    checkpoint: str | None

    @property
    def is_tiny(self) -> bool:
        return self.checkpoint is None

    def skeleton(self) -> PreTrainedModel:
        """The model on the meta device: no weights are read, and no memory is used."""
        with torch.device("meta"):
            return self._from_config()

    def build(self) -> PreTrainedModel:
        """The model in float32 and in evaluation mode, which turns off every kind of dropout."""
        with seeded(0):  # a checkpoint too may lack some weights, which are then drawn
            if self.is_tiny:
                model = self._from_config()
                enlarge_weights(model)
            else:
                model = self._from_checkpoint()
        return model.eval()

    def _from_config(self) -> PreTrainedModel:
        with explained(f"transformers cannot build a model from the config of {self.name}", "Check its values."):
            return build_model(self.model_class, self.config, attention=self.reference, dtype=torch.float32)

    def _from_checkpoint(self) -> PreTrainedModel:
        options = {"attn_implementation": self.reference} if self.reference else {}
        remedy = "Use a complete checkpoint, or pass --tiny to check a small random model of the same kind."
        with explained(f"Cannot load the weights of {self.name}", remedy):
            model_class = getattr(transformers, self.model_class)
            config = copy.deepcopy(self.config)
            return model_class.from_pretrained(self.checkpoint, config=config, dtype=torch.float32, **options)


def find_source(name: str, *, tiny: bool = False) -> Source:
    """A model type is always tiny. With `tiny`, a checkpoint's config is shrunk and its weights are left unread."""
    path = Path(name).expanduser()
    is_model_type = name in transformers.CONFIG_MAPPING or installed_example(name) is not None
    if is_model_type and not (path / "config.json").is_file():  # a saved model of the same name comes first
        return type_source(name)
    checkpoint, config = _read_config(name, path)
    model_class = _named_class(config) or _default_class(config)
    if tiny:
        return Source(name, _shrunk(config, name), model_class, _reference(config), checkpoint=None)
    return Source(name, config, model_class, _reference(config), checkpoint)


def type_source(model_type: str) -> Source:
    """A plugin's example of the type; failing that, the type's default config, shrunk."""
    if model_type not in transformers.CONFIG_MAPPING:
        raise SpcoreError(
            f"transformers {transformers.__version__} has no model type {model_type!r}.{_suggestion(model_type)} "
            "Use the `model_type` of the model's config.json."
        )
    example = installed_example(model_type)
    with explained(f"Model type {model_type!r} has no usable default config", "Name a checkpoint instead."):
        if example is not None:
            config = example_config(model_type, example)
        else:
            config = _shrunk(transformers.AutoConfig.for_model(model_type), model_type)
    return Source(model_type, config, _default_class(config), _reference(config), checkpoint=None)


def takes(model: PreTrainedModel, argument: str) -> bool:
    """Whether the model's `forward` has a parameter of this name."""
    return argument in parameter_names(model.__class__)


def example_length(model: PreTrainedModel, length: int) -> int:
    """`length` if the model's example batch grows with it. 0 if it has only images, or captions of a bounded size.

    The example is asked for a modest batch, since `length` may be far too large to make one.
    """
    if is_speech_model(model):
        return length
    tried_length = min(length, MAX_CAPTION_LENGTH)
    if not takes(model, "input_ids") or tried_length < MIN_CHECK_LENGTH:
        return 0
    with explained(f"Cannot make up a batch for {type(model).__name__}", "Name a checkpoint of a language model."):
        tokens = example_batch(model, tried_length).get("input_ids")
    grows = tokens is not None and tokens.shape[-1] > tried_length // 2
    return length if grows else 0


def _read_config(name: str, path: Path) -> tuple[str, PreTrainedConfig]:
    """Where the weights are, and the config. `name` is a JSON file, a folder or a hub name."""
    remedy = "It must be JSON in UTF-8, as save_pretrained writes."
    if path.is_file():
        if path.suffix != ".json":
            raise SpcoreError(f"{name} is a file. Name the folder that holds the model's config.json.")
        location = str(path)
        checkpoint = str(path.parent)
    elif name and path.is_dir():  # the empty name would stand for the current folder
        if not (path / "config.json").is_file():
            raise SpcoreError(f"The folder {name} has no config.json. Name a folder that save_pretrained wrote.")
        location = checkpoint = str(path)
    elif _HUB_NAME.fullmatch(name):
        location = checkpoint = name
        remedy = "There is no such folder either. Check the name, the network, and your access to the model."
    else:
        raise SpcoreError(
            f"{name!r} is not a folder, a hub name (owner/name) or a model type of transformers "
            f"{transformers.__version__}.{_suggestion(name)} `spcore plugins` lists the types that plugins cover."
        )

    with explained(f"Cannot read the config of {name}", remedy):
        settings, _ = PreTrainedConfig.get_config_dict(location)
        model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise SpcoreError(
            f"The config of {name} has the model_type {model_type!r}, which transformers {transformers.__version__} "
            "does not know. The command line runs no remote code: load the model in a script, and pass it to "
            "spcore.detect or spcore.testing.check_family."
        )
    with explained(f"transformers rejects the config of {name}", "Correct that value."):
        return checkpoint, transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)


def _suggestion(name: str) -> str:
    close = difflib.get_close_matches(name.lower(), list(transformers.CONFIG_MAPPING.keys()), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


def _reference(config: PreTrainedConfig) -> str | None:
    text_config = config.get_text_config()
    for model_type in (config.model_type, text_config.model_type):
        example = installed_example(model_type)
        if example is not None and example.reference:
            return example.reference
    if getattr(text_config, "attn_logit_softcapping", None):
        return "eager"  # sdpa drops the cap
    return None


def _named_class(config: PreTrainedConfig) -> str | None:
    """The first of the config's `architectures`, if transformers has that class."""
    name = next(iter(config.architectures or ()), None)
    return name if isinstance(name, str) and hasattr(transformers, name) else None


def _default_class(config: PreTrainedConfig) -> str:
    example = installed_example(config.model_type)
    if example is not None:
        return example.model_class
    for auto_class, table in _AUTO_CLASSES.items():
        if type(config) in getattr(transformers, table):
            return auto_class
    return "AutoModel"


def _shrunk(config: PreTrainedConfig, name: str) -> PreTrainedConfig:
    with explained(f"Cannot shrink the config of {name}", "Check a small checkpoint of this kind, without --tiny."):
        return shrink_config(config)
