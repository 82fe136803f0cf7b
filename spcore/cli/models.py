"""Turns the MODEL argument into a config and a model."""

from __future__ import annotations

import copy
import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from spcore.cli.output import explained
from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.host.registry import get_registry
from spcore.kit.family import Example
from spcore.testing.examples import enlarge_weights
from spcore.testing.shrink import shrink_config

_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    """`checkpoint` is where the weights come from; without one they are random, and the same in every process.

    model_class: a name exported by transformers.
    reference: the attention implementation that gives the stock model's true results, if not its default.
    """

    name: str
    config: Any
    model_class: str
    reference: str | None
    checkpoint: str | None

    def skeleton(self) -> Any:
        """The model on the meta device: no weights are read, and no memory is used."""
        with torch.device("meta"):
            return self._with_random_weights()

    def build(self) -> Any:
        """The model in float32 and in evaluation mode, which turns off every kind of dropout."""
        if self.checkpoint is None:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                model = self._with_random_weights()
                enlarge_weights(model)
            return model.eval()
        remedy = "Use a complete checkpoint, or pass --tiny to check a small random model of the same kind."
        with explained(f"Cannot load the weights of {self.name}", remedy), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # for weights that the checkpoint lacks
            cls = getattr(transformers, self.model_class)
            return cls.from_pretrained(self.checkpoint, config=copy.deepcopy(self.config), **self._options()).eval()

    def _options(self) -> dict[str, Any]:
        return {"dtype": torch.float32, **({"attn_implementation": self.reference} if self.reference else {})}

    def _with_random_weights(self) -> nn.Module:
        cls = getattr(transformers, self.model_class)
        build = compat.builder(cls)
        with explained(f"transformers cannot build a model from the config of {self.name}", "Check its values."):
            return build(copy.deepcopy(self.config), **self._options())


def find_source(name: str, *, tiny: bool = False) -> Source:
    """A model type is always tiny. With `tiny`, a checkpoint's config is shrunk and its weights are left unread."""
    path = Path(name).expanduser()
    if not (path / "config.json").is_file() and (name in transformers.CONFIG_MAPPING or _example(name)):
        return type_source(name)
    checkpoint, config = _read_config(name, path)
    named = next(iter(config.architectures or ()), None)
    model_class = named if isinstance(named, str) and hasattr(transformers, named) else _default_class(config)
    if tiny:
        return Source(name, _shrunk(config, name), model_class, _reference(config), None)
    return Source(name, config, model_class, _reference(config), checkpoint)


def type_source(model_type: str) -> Source:
    """A plugin's example of the type; failing that, the type's default config, shrunk."""
    if model_type not in transformers.CONFIG_MAPPING:
        raise SpcoreError(
            f"transformers {transformers.__version__} has no model type {model_type!r}.{_suggestion(model_type)} "
            "Use the `model_type` of the model's config.json."
        )
    example = _example(model_type)
    with explained(f"Model type {model_type!r} has no usable default config", "Name a checkpoint instead."):
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(dict(example.config if example else {})))
    config = config if example else _shrunk(config, model_type)
    return Source(model_type, config, _default_class(config), _reference(config), None)


def _read_config(name: str, path: Path) -> tuple[str, Any]:
    if path.is_file():
        if path.suffix != ".json":
            raise SpcoreError(f"{name} is a file. Name the folder that holds the model's config.json.")
        checkpoint, where, remedy = str(path.parent), str(path), "It must be JSON in UTF-8, as save_pretrained writes."
    elif name and path.is_dir():
        if not (path / "config.json").is_file():
            raise SpcoreError(f"The folder {name} has no config.json. Name a folder that save_pretrained wrote.")
        checkpoint, where, remedy = str(path), str(path), "It must be JSON in UTF-8, as save_pretrained writes."
    elif _HUB_NAME.fullmatch(name):
        checkpoint, where = name, name
        remedy = "There is no such folder either. Check the name, the network, and your access to the model."
    else:
        raise SpcoreError(
            f"{name!r} is not a folder, a hub name (owner/name) or a model type of transformers "
            f"{transformers.__version__}.{_suggestion(name)} `spcore plugins` lists the types that plugins cover."
        )
    with explained(f"Cannot read the config of {name}", remedy):
        model_type = transformers.PreTrainedConfig.get_config_dict(where)[0].get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise SpcoreError(
            f"The config of {name} has the model_type {model_type!r}, which transformers {transformers.__version__} "
            "does not know. The command line runs no remote code: load the model in a script, and pass it to "
            "spcore.detect or spcore.testing.check_family."
        )
    with explained(f"transformers rejects the config of {name}", "Correct that value."):
        return checkpoint, transformers.AutoConfig.from_pretrained(where, trust_remote_code=False)


def _suggestion(name: str) -> str:
    close = difflib.get_close_matches(name.lower(), list(transformers.CONFIG_MAPPING.keys()), 1, 0.7)
    return f" Did you mean {close[0]}?" if close else ""


def _example(model_type: str) -> Example | None:
    return next(filter(None, (plugin.examples.get(model_type) for plugin in get_registry().plugins)), None)


def _reference(config: Any) -> str | None:
    text = config.get_text_config()
    examples = filter(None, (_example(part.model_type) for part in (config, text)))
    declared = next(filter(None, (example.reference for example in examples)), None)
    return declared or ("eager" if getattr(text, "attn_logit_softcapping", None) else None)  # sdpa drops the cap


def _default_class(config: Any) -> str:
    if example := _example(config.model_type):
        return example.model_class
    fitting = (name for name, mapping in _AUTO_CLASSES.items() if type(config) in getattr(transformers, mapping))
    return next(fitting, "AutoModel")


def _shrunk(config: Any, name: str) -> Any:
    with explained(f"Cannot shrink the config of {name}", "Check a small checkpoint of this kind, without --tiny."):
        return shrink_config(config)
