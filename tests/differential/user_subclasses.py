"""Subclasses of a model, as users write them."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import CausalLMOutput


class PlainResult:
    """Not a mapping, a sequence or a dataclass, so nothing can find the tensors in it."""

    def __init__(self, output: Any) -> None:
        self.read = lambda: output


def make_subclass(model: nn.Module, kind: str) -> None:
    """Change the class of `model`, in place."""

    class ReturnsPlainObject(type(model)):
        def forward(self, **batch):
            return PlainResult(super().forward(**batch))

    class StoresLoss(type(model)):
        def forward(self, **batch):
            self.stored_loss = super().forward(**batch).loss

    class RunsExtraLayer(type(model)):
        """As in multi-token prediction."""

        def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None, use_cache=None, **unused):
            hidden = self.model(
                input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, use_cache=use_cache
            ).last_hidden_state
            mask = create_causal_mask(self.config, hidden, attention_mask, None, position_ids=position_ids)
            positions = torch.arange(hidden.shape[1])[None] if position_ids is None else position_ids
            rotary = self.model.rotary_emb(hidden, positions)
            logits = self.lm_head(self.extra_layer(hidden, attention_mask=mask, position_embeddings=rotary))
            loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
            return CausalLMOutput(loss=loss, logits=logits)

    if kind == "extra layer":
        model.extra_layer = copy.deepcopy(model.model.layers[0], {id(model.config): model.config})
    classes = {"plain object": ReturnsPlainObject, "stored loss": StoresLoss, "extra layer": RunsExtraLayer}
    model.__class__ = classes[kind]
