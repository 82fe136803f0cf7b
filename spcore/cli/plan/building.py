"""Builds the model that one rank computes with: its slice of each matrix, its own experts, and any adapters.

transformers' own tensor and expert parallelism needs real peers, and the routers' values. So its plans are followed
here on plain tensors, with a copy in the place of each collective. The routing is taken to be even.
"""

from __future__ import annotations

import importlib.util
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from spcore.cli.output import explained
from spcore.cli.plan.job import Job, Mesh
from spcore.cli.workload import Workload
from spcore.compat.distributed_config import HOLDS_SOME_EXPERTS
from spcore.errors import SpcoreError
from spcore.model.discovery.detect import detect
from spcore.model.discovery.towers import layers_of, mixers

# transformers' styles of tensor parallelism, by the dimension of the weight that they divide.
_DIVIDED_DIMENSION = {
    "colwise": 0,
    "unit_colwise": 0,
    "colwise_gather_output": 0,
    "embedding_rowwise": 0,
    "rowwise": 1,
    "unit_rowwise": 1,
    "rowwise_split_input": 1,
}
_UNDIVIDED = ("replicated_with_grad_allreduce", "replicate", "mla_kv_a_proj", "local_params")
_DISPATCHED = "ep_dispatch_experts"
_ALL_LINEAR = "all-linear"
Send = Callable[[float], None]  # counts bytes


class Links:
    """Where the slices' collectives report the bytes that they send."""

    def __init__(self) -> None:
        self.count: Callable[[str, float], None] = lambda what, amount: None

    def send(self, size: float, *, remote: bool) -> None:
        self.count("blocking_remote" if remote else "blocking_local", size)


@dataclass(frozen=True)
class RankModel:
    """A model on the meta device.

    Attributes:
        module: The transformers model, with any adapters in it.
        experts: The modules that hold only this rank's experts.
        links: What its collectives report to.
        lora_targets: PEFT's `target_modules`, if it has adapters.
    """

    module: PreTrainedModel
    experts: list[nn.Module] = field(default_factory=list)
    links: Links = field(default_factory=Links)
    lora_targets: list[str] = field(default_factory=list)


def build(workload: Workload, job: Job) -> RankModel:
    """The weights have the dtype in which the model's modules hold them during a step."""
    model = RankModel(replace(workload, checkpointing=job.checkpointing).model("meta"))
    if job.mesh.expert > 1:
        _divide_experts(model, job.mesh)
    if job.mesh.tensor > 1:
        _divide_matrices(model, job.mesh)
    if job.lora_rank:
        model.lora_targets.extend(_lora_targets(model))
        _add_adapters(model.module, job.lora_rank, model.lora_targets)
    if job.master_weights:
        dtype = torch.float32 if job.uses_autocast else getattr(torch, workload.dtype)
        for weight in model.module.parameters():
            if weight.requires_grad:
                weight.data = weight.data.to(dtype)
    return model


def planned_modules(model: PreTrainedModel, kind: str) -> dict[nn.Module, str]:
    """The modules that the model's `tp_plan`, `ep_plan` or `fsdp_plan` names, with their styles."""
    plan: Mapping[str, str] = getattr(model, f"{kind}_plan", None) or {}
    styles = {}
    for name, module in model.named_modules():
        style = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
        if style is not None:
            styles[module] = style
    return styles


def count_experts(model: PreTrainedModel) -> int:
    """In a layer, or 0 if transformers cannot divide them among ranks."""
    counts = [module.num_experts for module, style in planned_modules(model, "ep").items() if style == _DISPATCHED]
    return math.gcd(*cast(list[int], counts))


def _lora_targets(model: RankModel) -> list[str]:
    """PEFT cannot adapt divided experts, and takes an MLP's names to mean them too. Attention alone is left then."""
    if not model.experts:
        return [_ALL_LINEAR]
    names = set()
    for tower in detect(model.module).towers:
        for layer in layers_of(tower) if tower.kind == "text" else ():
            for mixer in mixers(tower, layer):
                names |= {name for name, child in mixer.named_children() if isinstance(child, nn.Linear)}
    return sorted(names)


def _add_adapters(model: PreTrainedModel, rank: int, targets: list[str]) -> None:
    if importlib.util.find_spec("peft") is None:
        raise SpcoreError("--lora needs PEFT. Install it with `pip install peft`.")
    import peft

    with explained(f"PEFT cannot add adapters to {type(model).__name__}", "Leave out --lora."), torch.device("meta"):
        peft.get_peft_model(
            model, peft.LoraConfig(r=rank, target_modules=_ALL_LINEAR if targets == [_ALL_LINEAR] else targets)
        )


def _shrink(module: nn.Module, name: str, dimension: int, parts: int) -> None:
    weight = module.get_parameter(name)
    shape = list(weight.shape)
    shape[dimension] = math.ceil(shape[dimension] / parts)
    weight.data = weight.data.new_empty(shape)


# Tensor parallelism.


def _divide_matrices(model: RankModel, mesh: Mesh) -> None:
    styles = planned_modules(model.module, "tp")
    _check_tensor_size(model.module, styles, mesh.tensor)
    send = partial(model.links.send, remote=mesh.spans_nodes(mesh.tensor))
    divided: set[Tensor] = set()  # a tied weight is divided once
    for module, style in styles.items():
        if style in _UNDIVIDED:
            continue
        dimension = _DIVIDED_DIMENSION[style]
        features = getattr(module, "out_features", 0)
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim > dimension and weight not in divided:
                divided.add(weight)
                _shrink(module, name, dimension, mesh.tensor)
        if isinstance(module, nn.Embedding):
            module.padding_idx = None  # it may lie in another rank's slice
            # Not in its `forward`: spcore splits an embedding only if that is torch's or transformers' own.
            module.register_forward_hook(partial(_sum_slices, mesh.tensor, send))
            continue
        module.forward = partial(_sliced_forward, module, style, features, mesh.tensor, send)
        if isinstance(module, nn.Linear):  # adapters take their sizes from these
            if style != "colwise_gather_output":
                module.out_features = module.weight.shape[0]
            if style != "rowwise_split_input":
                module.in_features = module.weight.shape[1]


def _check_tensor_size(model: PreTrainedModel, styles: Mapping[nn.Module, str], size: int) -> None:
    name = type(model).__name__
    if not styles:
        raise SpcoreError(f"transformers has no plan of tensor parallelism for {name}. Leave out --tensor-size.")
    unknown = set(styles.values()) - {*_DIVIDED_DIMENSION, *_UNDIVIDED}
    if unknown:
        raise SpcoreError(
            f"Cannot plan the styles {sorted(unknown)} in the tp_plan of {name}. Leave out --tensor-size."
        )
    heads = _kv_heads(model)
    if "colwise" in styles.values() and heads % size:
        raise SpcoreError(f"--tensor-size {size} must divide the {heads} key and value heads of {name}.")


def most_tensor_ranks(model: PreTrainedModel) -> int:
    """Any size of tensor parallelism that divides this number can be planned."""
    styles = set(planned_modules(model, "tp").values())
    return _kv_heads(model) if "colwise" in styles and styles <= {*_DIVIDED_DIMENSION, *_UNDIVIDED} else 1


def _kv_heads(model: PreTrainedModel) -> int:
    config = model.config.get_text_config()
    return getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 1)


def _sliced_forward(module: nn.Module, style: str, features: int, size: int, send: Send, inputs: Tensor) -> Tensor:
    """The `forward` of a module that holds one of `size` slices of its weight. Its whole output has `features`."""
    all_reduce = partial(_all_reduce, size, send)
    if "colwise" in style:
        inputs = _Collective.apply(inputs, _view, all_reduce)
    elif style == "rowwise_split_input":
        inputs = _resize(inputs, -1, math.ceil(inputs.shape[-1] / size), send)
    output = type(module).forward(module, inputs)
    if style == "colwise_gather_output":
        return _resize(output, -1, features, send)
    if style.endswith("colwise"):
        return output
    return _Collective.apply(output, all_reduce, _view)


def _sum_slices(size: int, send: Send, embedding: nn.Module, inputs: object, output: Tensor) -> Tensor:
    """The forward hook of an embedding that holds one of `size` slices of the vocabulary."""
    return _Collective.apply(output, partial(_all_reduce, size, send), _view)


def _all_reduce(size: int, send: Send, tensor: Tensor) -> Tensor:
    send(2 * tensor.nbytes * (1 - 1 / size))
    return tensor.clone()


class _Collective(torch.autograd.Function):
    """Runs one function on a tensor, and another on its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Callable[..., Tensor], back: Callable[..., Tensor]) -> Tensor:
        ctx.back = back
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def _view(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _resized(tensor: Tensor, *, dimension: int, length: int, send: Send) -> Tensor:
    """The result of an all-gather if it grows, and a rank's slice if it shrinks."""
    shape = list(tensor.shape)
    shape[dimension] = length
    result = tensor.new_empty(shape)
    if result.nbytes <= tensor.nbytes:
        return result
    send(result.nbytes - tensor.nbytes)
    return result if dimension == 0 else result.clone()  # the slices arrive one after another, and are then joined


def _resize(tensor: Tensor, dimension: int, length: int, send: Send) -> Tensor:
    there = partial(_resized, dimension=dimension, length=length, send=send)
    back = partial(_resized, dimension=dimension, length=tensor.shape[dimension], send=send)
    return _Collective.apply(tensor, there, back)


# Expert parallelism.


def _divide_experts(model: RankModel, mesh: Mesh) -> None:
    name, count = type(model.module).__name__, count_experts(model.module)
    if count == 0:
        raise SpcoreError(f"transformers has no plan of expert parallelism for {name}. Leave out --expert-size.")
    if count % mesh.expert:
        raise SpcoreError(f"--expert-size {mesh.expert} must divide the {count} experts of {name}.")
    for module, style in planned_modules(model.module, "ep").items():
        if style == _DISPATCHED:
            for weight_name, _ in module.named_parameters(recurse=False):
                _shrink(module, weight_name, 0, mesh.expert)
            module.num_experts //= mesh.expert  # type: ignore[assignment, operator]
            vars(module)[HOLDS_SOME_EXPERTS] = True
            module.forward = partial(_dispatch, module, mesh, model.links)
            model.experts.append(module)


def _dispatch(experts: nn.Module, mesh: Mesh, links: Links, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """`hidden [tokens, features]` goes to its `choices [tokens, k]` of experts, and as many rows arrive as leave."""

    def all_to_all(rows: Tensor) -> Tensor:
        links.send(rows.nbytes * (1 - 1 / mesh.expert), remote=mesh.spans_nodes(mesh.expert))
        return rows.clone()

    tokens = len(hidden)
    send = partial(links.send, remote=mesh.spans_nodes(mesh.tensor))
    if mesh.tensor > 1:  # ranks that hold the same tokens send a share each
        share = math.ceil(tokens / mesh.tensor)
        hidden, choices, weights = (_resize(tensor, 0, share, send) for tensor in (hidden, choices, weights))

    order = choices.flatten().argsort()
    arrived = _Collective.apply(hidden[order // choices.shape[1]], all_to_all, all_to_all)
    local_choices = order.new_empty(len(arrived), 1)
    results = type(experts).forward(
        experts, arrived, local_choices, torch.ones_like(local_choices, dtype=arrived.dtype)
    )
    returned = _Collective.apply(results, all_to_all, all_to_all)
    by_token = torch.empty_like(returned).index_put_((order,), returned)
    output = (by_token.unflatten(0, weights.shape) * weights[..., None]).sum(1)
    if mesh.tensor > 1:
        output = _resize(output, 0, tokens, send)
    return output.to(hidden.dtype)
