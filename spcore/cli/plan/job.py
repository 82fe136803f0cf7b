"""What `spcore plan` is asked about: how the devices are arranged, and how the model is trained on them."""

from __future__ import annotations

from dataclasses import dataclass

from spcore.errors import SpcoreError


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """The devices as data x sequence x tensor. Neighbours along the last are neighbouring devices.

    Attributes:
        sequence: The ranks that share a sequence.
        data: How many such groups there are, each with its own batch.
        tensor: The ranks that share each matrix.
        expert: The ranks among which the experts are divided. They are the same devices again.
        shard_weights: Whether FSDP2 was asked for.
        ranks_per_host: How many consecutive devices share a node.
    """

    sequence: int
    data: int = 1
    tensor: int = 1
    expert: int = 1
    shard_weights: bool = False
    ranks_per_host: int = 8

    def __post_init__(self) -> None:
        if self.expert > 1 and (self.expert % self.tensor or self.devices % self.expert):
            raise SpcoreError(
                f"--expert-size {self.expert} must be a multiple of --tensor-size ({self.tensor}), and divide the "
                f"{self.devices} devices (--data-size x --ranks x --tensor-size)."
            )

    @property
    def devices(self) -> int:
        return self.data * self.sequence * self.tensor

    @property
    def replicas(self) -> int:
        """The ranks that compute with the same slice of a dense matrix, and so average its gradient."""
        return self.data * self.sequence

    @property
    def needs_distributed_config(self) -> bool:
        return self.tensor > 1 or self.expert > 1

    @property
    def is_sharded(self) -> bool:
        """transformers' `DistributedConfig` always brings FSDP2 with it."""
        return self.replicas > 1 and (self.shard_weights or self.needs_distributed_config)

    def spans_nodes(self, consecutive_devices: int) -> bool:
        """Whether some of the blocks of this size, into which the devices are cut, lie on several nodes."""
        return self.devices > self.ranks_per_host and self.ranks_per_host % consecutive_devices != 0


@dataclass(frozen=True, kw_only=True)
class Job:
    """All the choices for one training step, besides the model and its batch.

    Attributes:
        mesh: The devices.
        lora_rank: That of the adapters, or 0 to train all weights.
        master_weights: The trained weights, their gradients and the optimiser's states are kept in float32.
        optimizer_states: How many copies of the trained weights the optimiser keeps.
        checkpointing: Whether the layers are recomputed in the backward pass.
        tile_mlp, offload_activations, strategy, ulysses_size, gather_outputs: For `parallelize`.
        on_cpu: The ranks run on CPUs, and not on accelerators.
    """

    mesh: Mesh
    lora_rank: int = 0
    master_weights: bool = False
    optimizer_states: int = 2
    checkpointing: bool = False
    tile_mlp: bool = False
    offload_activations: bool = False
    strategy: str = "auto"
    ulysses_size: int | None = None
    gather_outputs: bool = True
    on_cpu: bool = False

    @property
    def options(self) -> dict[str, object]:
        """The arguments for `parallelize` that differ from its defaults."""
        defaults = Job(mesh=self.mesh)
        names = ("strategy", "ulysses_size", "tile_mlp", "offload_activations", "gather_outputs")
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(defaults, name)}

    @property
    def uses_autocast(self) -> bool:
        """Under FSDP2, master weights are cast as they are gathered. Without it, each product casts its own."""
        return self.master_weights and not self.mesh.is_sharded
