"""Sets a model up as a case says, and runs a step. The stock model and the parallel one go through the same code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import peft
import torch
from drawn_batches import Batch
from drawn_cases import DECODERS, LANGUAGE_MODELS, Case
from torch import Tensor, nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from user_subclasses import PlainResult, make_subclass

import spcore
from spcore.testing import Step

_SAVED_BY_POLICY = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten.bmm.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
]
_CHECKPOINTING = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(create_selective_checkpoint_contexts, _SAVED_BY_POLICY),
    },
}


class Setup:
    """base: the transformers model. model: what is called, which LoRA wraps. outside: tensors that hooks bring in."""

    def __init__(self, case: Case, model: nn.Module, batch: Batch) -> None:
        self.case, self.batch = case, batch
        self.base = self.model = model
        self.outside: dict[str, Tensor] = {}
        self.perturbed_tokens: Tensor | None = None  # where a packed batch's tokens are, once it is unpacked
        found = spcore.detect(model)
        self.towers = [tower for tower in found.towers if not tower.replicated]
        self.layers = {tower.name: [layer for _, layer in found.layers(tower)] for tower in self.towers}
        self.last_tower = self.towers[-1]  # the decoder, if there is one
        if case.use.subclass:
            make_subclass(model, case.use.subclass)

    def all_layers(self) -> list[nn.Module]:
        return [layer for layers in self.layers.values() for layer in layers]

    def adapt(self) -> None:
        """Everything that may come before or after `parallelize`."""
        use = self.case.use
        torch.manual_seed(self.case.seed + 1)
        if use.lora:
            self._add_lora()
        if use.frozen:
            for parameter in self._frozen_parameters():
                parameter.requires_grad_(False)
        if use.checkpointing:
            enable = getattr(self.base, "activation_checkpointing_enable", None)  # the later of its two names
            with contextlib.suppress(NotImplementedError):  # raised for input embeddings that a vision model lacks
                (enable or self.base.gradient_checkpointing_enable)(_CHECKPOINTING[use.checkpointing])
        if use.steering:
            self._add_steering()
        if use.perturbation:
            self._add_perturbation()

    def _add_lora(self) -> None:
        random = self.case.random("lora")
        inside = {module for layer in self.all_layers() for module in layer.modules()}
        names = [name for name, module in self.base.named_modules() if module in inside and _is_adaptable(name, module)]
        targets = random.sample(names, random.randint(2, min(len(names), 8)))
        if hasattr(self.base, "lm_head") and random.random() < 0.3:
            targets.append("lm_head")
        task = "CAUSAL_LM" if self.case.family in DECODERS else None
        config = peft.LoraConfig(task_type=task, r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False)
        self.model = peft.get_peft_model(self.base, config)

    def _frozen_parameters(self) -> list[nn.Parameter]:
        everything, part = list(self.model.parameters()), self.case.use.frozen
        if part == "random half":
            return self.case.random("frozen").sample(everything, len(everything) // 2)
        if part == "all but the last layer":
            trained = set(self.all_layers()[-1].parameters())
            return [parameter for parameter in everything if parameter not in trained]
        if part == "embeddings":
            return list(self.base.get_input_embeddings().parameters())
        modules = {
            "first layer": self.all_layers()[0],
            "vision tower": self.towers[0].module,
            "decoder": self.last_tower.module,
        }
        return list(modules[part].parameters())

    def _add_steering(self) -> None:
        values = 0.3 * torch.randn(self.last_tower.module.config.hidden_size)
        vector = nn.Parameter(values) if self.case.use.steering == "parameter" else values.requires_grad_()
        self.outside["steering vector"] = vector

        def steer(module: nn.Module, args: Any, output: Any) -> Any:
            return (output[0] + vector, *output[1:]) if isinstance(output, tuple) else output + vector

        self.case.random("steering").choice(self.layers[self.last_tower.name]).register_forward_hook(steer)

    def _add_perturbation(self) -> None:
        embeddings = self.base.get_input_embeddings()
        values = 0.1 * torch.randn(*self.batch["input_ids"].shape, embeddings.embedding_dim)
        delta = self.outside["perturbation"] = values.requires_grad_()

        def perturb(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            if self.perturbed_tokens is not None:
                return output + torch.zeros_like(output).masked_scatter(self.perturbed_tokens[..., None], delta)
            return output + delta if output.shape == delta.shape else output  # a call that fails has its own length

        embeddings.register_forward_hook(perturb)

    def add_recording_hook(self) -> None:
        random, seen = self.case.random("recording"), []
        layer = random.choice(self.all_layers())
        module = random.choice([layer, random.choice(list(layer.modules()))])
        module.register_forward_hook(lambda module, args, output: seen.append(first_tensor(output).detach().clone()))

    def step(self, batch: Batch) -> Step:
        """One forward and backward pass, of an objective that depends on the loss and on every other output."""
        leaves = {**dict(self.model.named_parameters()), **self.outside}
        for leaf in leaves.values():
            leaf.grad = None
        outputs = self._outputs(batch)
        objective = sum(tensor if tensor.ndim == 0 else _weigh(tensor) for tensor in outputs.values())
        gradients: dict[str, Tensor | None] = {}
        wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        if objective.requires_grad and wanted and self.case.use.autograd_grad:
            found = torch.autograd.grad(objective, list(wanted.values()), allow_unused=True)
            gradients = {f"{name} (returned)": gradient for name, gradient in zip(wanted, found, strict=True)}
        elif objective.requires_grad:
            objective.backward()
        gradients.update({name: leaf.grad for name, leaf in leaves.items()})
        return Step({name: tensor.detach() for name, tensor in outputs.items()}, gradients)

    def _outputs(self, batch: Batch) -> dict[str, Tensor]:
        output = self.model(**batch)
        if self.case.use.subclass == "stored loss":
            return {"loss": self.base.stored_loss}
        fields = dict(output.read() if isinstance(output, PlainResult) else output)
        if self.case.family in LANGUAGE_MODELS and "labels" in batch and not self.case.options.get("keep_logits"):
            fields.pop("logits", None)
        return {name: _at_real_tokens(tensor, batch) for name, tensor in _float_tensors("output", fields)}


def first_tensor(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else next(item for item in output if isinstance(item, Tensor))


def _is_adaptable(name: str, module: nn.Module) -> bool:
    """For MoE types, PEFT takes the MLP's names to mean the fused experts, and rewrites the targets."""
    ambiguous = name.rpartition(".")[2] in ("gate", "gate_proj", "up_proj", "down_proj")
    return isinstance(module, nn.Linear) and not ambiguous


def _float_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and value.is_floating_point():
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _float_tensors(f"{name}.{key}", item)


def _at_real_tokens(tensor: Tensor, batch: Batch) -> Tensor:
    """`[B, S, features]` or `[B * S, features]` -> `[tokens, features]`. Outputs at padding are unspecified."""
    if "input_ids" not in batch:
        return tensor
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    if tensor.ndim == 3 and tensor.shape[:2] == real.shape:
        return tensor[real]
    return tensor[real.flatten()] if tensor.ndim == 2 and len(tensor) == real.numel() else tensor


def _weigh(tensor: Tensor) -> Tensor:
    weights = torch.arange(tensor.numel()).mul(0.7).sin() / tensor.numel() ** 0.5
    return (tensor.flatten() * weights).sum()
