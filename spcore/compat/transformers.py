"""transformers' private names and internals, and where its versions differ."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from spcore.compat.library import Library
from spcore.compat.torch import forward_hooks
from spcore.errors import SpcoreError

TRANSFORMERS = Library("transformers", ">=5.17,<5.28")
_implementation = TRANSFORMERS.member("PreTrainedConfig", "_attn_implementation", "splitting attention")
_from_config = TRANSFORMERS.member("PreTrainedModel", "_from_config", "building a model with random weights")
_collector = TRANSFORMERS.module_name(
    "transformers.utils.output_capturing", "_active_collector", "outputs such as hidden states and router logits"
)
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
checkpoint_function = TRANSFORMERS.member("checkpointed layer", CHECKPOINT_FUNCTION, "checkpointing a compiled layer")
INITIALIZED_FLAG = TRANSFORMERS.key("PreTrainedModel", "_is_hf_initialized")
# The steps of `generate` that spcore overrides.
PREPARE_CACHE = "_prepare_cache_for_generation"
LOGITS_PROCESSOR = "_get_logits_processor"
STOPPING_CRITERIA = "_get_stopping_criteria"
ENCODE_IMAGES = TRANSFORMERS.key("PreTrainedModel", "_prepare_multimodal_encoder_kwargs_for_generation")  # not in 5.17
ENCODE_SOURCE = TRANSFORMERS.key("PreTrainedModel", "_prepare_text_encoder_decoder_kwargs_for_generation")
ENCODE_SOURCE_IN_5_17 = "_prepare_encoder_decoder_kwargs_for_generation"
SPLIT_SEGMENTS = "_postprocess_outputs"  # of speech models, which generate a recording's segments one by one
_GENERATION_STEPS = [
    TRANSFORMERS.member("PreTrainedModel", name, "`generate`")
    for name in (PREPARE_CACHE, LOGITS_PROCESSOR, STOPPING_CRITERIA)
]

IMPLEMENTATION = "spcore"
# The cache argument is `past_key_values` in 5.17 and `cache` in 5.27; some layers have a name of their own.
CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past", "cache_params")
# Given a cache under such a name, 5.17's `generate` does not skip the tokens that are in it. The caller has to.
CACHES_OF_UNKNOWN_LENGTH = ("cache_params",)


def check_can_generate(module: nn.Module) -> None:
    for step in _GENERATION_STEPS:
        step(type(module))  # raises if it is gone


def key_sources(config: PreTrainedConfig) -> dict[int, int]:
    """For each of the last `num_kv_shared_layers` layers, the earlier one of its type whose keys it should reuse."""
    shared = getattr(config, "num_kv_shared_layers", None)
    types = getattr(config, "layer_types", None)
    if not shared or not types:
        return {}
    first = max(len(types) - shared, 0)
    last_of_type = {kind: index for index, kind in enumerate(types[:first])}
    return {index: last_of_type[types[index]] for index in range(first, len(types)) if types[index] in last_of_type}


def builder(cls: Any) -> Callable[..., Any]:
    """The function that makes a model of this class, or Auto class, from a config."""
    return _from_config(cls) if issubclass(cls, PreTrainedModel) else cls.from_config


def loss_changes(module: nn.Module, loss: Callable[..., Any]) -> dict[tuple[object, str], Any]:
    """For `shadowed`: what the public setter of `loss_function` would change."""
    recorder = SimpleNamespace()
    PreTrainedModel.loss_function.fset(recorder, loss)
    return {(module, name): value for name, value in vars(recorder).items()}


def has_stock_loss(module: PreTrainedModel) -> bool:
    return module.loss_function is ForCausalLMLoss


def only_scores_inner_logits(model: nn.Module) -> bool:
    """Whether a model around a causal LM just hands that one's logits to its `loss_function`, and returns them.

    Others of that form may slice them or return them twice, and callers count on getting theirs beside the loss.
    """
    return getattr(getattr(model, "config", None), "model_type", None) == "llama4"


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def calls_attention_interface(cls: type) -> bool:
    """Whether a `forward` of the class, or of a base, looks its attention function up in transformers' table."""
    return _names_the_interface(cls)


@lru_cache(maxsize=1024)
def _names_the_interface(cls: type) -> bool:
    for base in cls.__mro__:
        if "forward" in vars(base):
            code = getattr(inspect.unwrap(vars(base)["forward"]), "__code__", None)
            if code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names:
                return True
    return False


def attention_functions(implementation: str, module_class: type | None) -> tuple[Any, Any]:
    """The attention function and the mask function that the stock model would call. Either may be None."""
    build_mask = ALL_MASK_ATTENTION_FUNCTIONS.get(implementation)
    if implementation in ALL_ATTENTION_FUNCTIONS or module_class is None:
        return ALL_ATTENTION_FUNCTIONS.get(implementation), build_mask
    return _forward_globals(module_class).get("eager_attention_forward"), build_mask


@lru_cache(maxsize=1024)
def _forward_globals(cls: Any) -> dict[str, Any]:
    return getattr(inspect.unwrap(cls.forward), "__globals__", {})


def hides_padding_unless_cached(model_class: type) -> bool:
    """Whether the model's decoder masks its padding tokens if it gets no mask and no cache. It trains without one."""
    return "make_default_2d_attention_mask" in _forward_globals(model_class)


def home_of(function: Any) -> str:
    """The name of the module whose code it is, or "". `functools.wraps` does not change that."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_own_function(function: Any) -> bool:
    """Whether it is transformers' code, or None. `functools.wraps` does not make it so."""
    while isinstance(function, partial):
        function = function.func
    home = home_of(function)
    if home.startswith(("transformers.", "torch.")) and hasattr(function, "__wrapped__"):  # one of their decorators
        return is_own_function(function.__wrapped__)
    return function is None or home.startswith("transformers.")


def attention_reads(argument: str, implementation: str, module_class: type) -> bool:
    """Whether the stock attention function, or the model's eager one, may read a keyword argument."""
    for name in (implementation, "eager"):
        function, _ = attention_functions(name, module_class)
        code = None if function is None else getattr(inspect.unwrap(function), "__code__", None)
        if code is not None and argument in (*code.co_varnames, *code.co_consts):
            return True
    return False


def left_to_the_module(length: int, hints: Mapping[str, Any]) -> bool | None:
    """For a batch without padding: if the stock model would build no mask, whether the one it skips is causal.

    Its attention module's `is_causal` then decides, and a few modules say the opposite of their mask.
    """
    config, window = real_config(hints.get("config")), hints.get("local_size")
    always_builds = getattr(config, "_attn_implementation", "eager") in ("eager", "flex_attention")
    if always_builds or (window and length >= window):
        return None
    if hints.get("allow_is_causal_skip"):
        return True
    return False if hints.get("allow_is_bidirectional_skip") else None


def is_bidirectional(hints: Mapping[str, Any]) -> bool:
    """Whether a mask function's arguments are those of a mask that is not causal, as cross-attention's is."""
    return "allow_is_bidirectional_skip" in hints and not hints.get("allow_is_causal_skip")


def captured_outputs(layer: nn.Module) -> list[list[Any]]:
    """The lists into which transformers' hooks are collecting hidden states, router logits and the like."""
    try:
        collected = _collector().get() or {}
    except SpcoreError:
        # transformers installs those hooks when a call first asks for such outputs.
        hooks = (hook for module in layer.modules() for hook in forward_hooks(module).values())
        if any((getattr(hook, "__module__", None) or "").startswith("transformers.") for hook in hooks):
            raise
        return []
    return [values for values in collected.values() if isinstance(values, list)]


def routed_configs(modules: Iterable[nn.Module], only: Collection[int] | None = None) -> dict[tuple[object, str], Any]:
    """For `shadowed`: give each module a config that names spcore's attention, and is the real one in all else.

    The real config may be shared with other models, and is saved with this one, so it never changes. With `only`,
    just the configs and sub-configs with those ids are routed.
    """
    views: dict[int, Any] = {}
    changes: dict[tuple[object, str], Any] = {}
    for module in modules:
        config = module.__dict__.get("config")
        if isinstance(config, PreTrainedConfig):
            if id(config) not in views:
                views[id(config)] = _view(config, only)
            changes[module, "config"] = views[id(config)]
    return changes


def implementation_of(config: Any) -> str:
    """The `attn_implementation` that the model was loaded with, if it has a config."""
    return str(_implementation(real_config(config)) or "") if isinstance(config, PreTrainedConfig) else ""


def real_config(config: Any) -> Any:
    """The config itself, from one of the views that `routed_configs` makes."""
    return getattr(config, "_spcore_real", config)


def _view(config: Any, only: Collection[int] | None) -> Any:
    """An object of a subclass of the config's class, which shares the config's `__dict__`, and so sees its changes."""
    config = real_config(config)
    is_routed = only is None or id(config) in only
    routed_parts: tuple[str, ...] = ()
    if only is not None:
        routed_parts = tuple(name for name in config.sub_configs if id(vars(config).get(name)) in only)
    if not is_routed and not routed_parts:
        return config
    cls: type = type(config)
    view: Any = object.__new__(_view_class(cls, is_routed, routed_parts))
    object.__setattr__(view, "__dict__", config.__dict__)
    object.__setattr__(view, "_spcore_real", config)
    return view


@lru_cache(maxsize=1024)
def _view_class(cls: type, is_routed: bool, routed_parts: tuple[str, ...]) -> type:
    view = type(cls.__name__, (_Slot, cls), {"__module__": cls.__module__})
    if is_routed:
        _implementation(cls)  # raises if it is gone
        view._attn_implementation = property(lambda self: IMPLEMENTATION)  # type: ignore[attr-defined]
    for name in routed_parts:
        setattr(view, name, property(lambda self, name=name: _view(self.__dict__[name], None)))  # type: ignore[misc]
    return view


class _Slot:
    """Room for the real config outside the shared `__dict__`. It also stops transformers' subclass hook."""

    __slots__ = ("_spcore_real",)

    def __init_subclass__(cls) -> None:
        pass
