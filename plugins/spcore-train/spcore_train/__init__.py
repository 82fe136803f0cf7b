"""Trainer, TRL and accelerate support, meshes and data loading for spcore."""

from spcore_train.accelerator import Accelerator
from spcore_train.data import make_loader, make_mesh, share_batches
from spcore_train.trainer import SequenceParallelMixin

__all__ = ["Accelerator", "SequenceParallelMixin", "make_loader", "make_mesh", "share_batches"]
