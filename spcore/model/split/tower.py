"""What a parallel model keeps for each tower that it splits."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace

import torch
from torch import nn

from spcore.kit.family import Tower
from spcore.kit.wrap import Wrap
from spcore.model.discovery.towers import label_of, layers_of, mixers, modules_with_config
from spcore.model.guard.custom_attention import AttentionFunctions
from spcore.model.report.plans import PlanRecord


@dataclass
class LayerState:
    """What is known of one layer between calls.

    Attributes:
        has_mixers: Whether it has a token mixer, which then must take notice of the split.
        last_graph_is_split: Whether its last call with gradients ran on a shard, as a recomputation then must.
    """

    has_mixers: bool
    last_graph_is_split: bool = False


class SplitTower:
    """A plugin's `Tower`, with all that `parallelize` has worked out for it.

    Attributes:
        spec: What the plugin declared.
        wrap: How the layers' arguments are split.
        routed: The modules whose config must name spcore's attention while the tower runs.
        layer_states: One for each layer that the tower had at `parallelize`.
        record: Its last pass, for `explain`.
        plain_functions: The user's attention functions that have proved plain.
    """

    def __init__(self, spec: Tower, wrap: Wrap, rank: int) -> None:
        self.spec = spec
        self.wrap = wrap
        self.label = label_of(spec)
        self.routed = modules_with_config(spec)
        self.layer_states = [LayerState(has_mixers=bool(mixers(spec, layer))) for layer in self.layers]
        self.record = PlanRecord(self.label, spec.plugin, rank)
        self.plain_functions: list[AttentionFunctions] = []

    @property
    def layers(self) -> nn.ModuleList:
        return layers_of(self.spec)

    def note_unsplit_pass(self) -> None:
        """Its layers run as stock, so a checkpoint may recompute them without a shard."""
        self.record.tokens = ()
        if torch.is_grad_enabled():
            for state in self.layer_states:
                state.last_graph_is_split = False

    def in_copy(self, module: nn.Module) -> SplitTower:
        """This tower in a shallow copy of its module, which has the same weights, and may have other wrappers."""
        tower = copy.copy(self)
        tower.spec = replace(self.spec, module=module)
        tower.routed = modules_with_config(tower.spec)
        return tower
