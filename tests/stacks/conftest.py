import re
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import transformers.models.llama.modeling_llama
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import spcore.api.parallelize  # noqa: F401
from spcore.testing import Step, assert_same_step
from spcore.testing.generation import generate_step

WRAPPER_NAMES = re.compile(r"^(_orig_mod\.)?module\.|_checkpoint_wrapped_module\.|_orig_mod\.")


class Kit:
    """One global batch, dealt out to data-parallel groups, whose mean loss is the global batch's."""

    @staticmethod
    def mesh(data, sequence):
        return init_device_mesh("cpu", (data, sequence), mesh_dim_names=("dp", "sp"))

    @staticmethod
    def world():
        return init_device_mesh("cpu", (dist.get_world_size(),))

    @staticmethod
    def batch(seed=0, part=0, parts=1):
        """Four rows whose lengths and numbers of targets differ widely. A part is padded to its own longest row."""
        generator = torch.Generator().manual_seed(seed)
        lengths = torch.tensor([34, 17, 7, 3]) + torch.randint(0, 3, (4,), generator=generator)
        tokens = torch.randint(3, 128, (4, int(lengths.max())), generator=generator)
        mask = torch.arange(tokens.shape[1]) < lengths[:, None]
        labels = tokens.masked_fill(~mask, -100)
        labels[0, :12] = -100
        share = int((labels[:, 1:] != -100).sum()) / parts
        index = slice(part * 4 // parts, (part + 1) * 4 // parts), slice(int(lengths[part * 4 // parts]))
        batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
        return {**{name: value[index].clone() for name, value in batch.items()}, "num_items_in_batch": share}

    def loss(self, model, seed=0, mesh=None):
        part = () if mesh is None else (mesh["dp"].get_local_rank(), mesh["dp"].size())
        return model(**self.batch(seed, *part), use_cache=False).loss

    def train(self, model, mesh=None, *, steps=20, accumulation=1, postpone=nullcontext, clip=2.5):
        """SGD with clipping that bites. Returns the global losses, the gradient norms and the last weights."""
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses, norms = [], []
        for step in range(steps):
            total = 0
            for micro in range(accumulation):
                with postpone() if micro < accumulation - 1 else nullcontext():
                    loss = self.loss(model, step * accumulation + micro, mesh) / accumulation
                    loss.backward()
                total += loss.detach()
            losses.append(total)
            norms.append(self.whole(torch.nn.utils.clip_grad_norm_(model.parameters(), clip)))
            optimizer.step()
            optimizer.zero_grad()
        losses = torch.stack(losses)
        if mesh is not None:
            dist.all_reduce(losses)
            losses /= dist.get_world_size()
        return Step({"losses": losses, "norms": torch.stack(norms), **self.weights(model)}, {})

    def generate(self, model):
        """The logits of five greedy steps. The model is left in training mode."""
        logits = generate_step(model.eval(), {"input_ids": self.batch()["input_ids"][:2]}, 5)[1]
        model.train()
        return Step({"logits": logits}, {})

    @staticmethod
    def whole(tensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def weights(self, model):
        return {WRAPPER_NAMES.sub("", name): self.whole(p.detach()).clone() for name, p in model.named_parameters()}

    def gradients(self, model):
        """Takes them: the model is left with none."""
        step = Step({}, {WRAPPER_NAMES.sub("", name): self.whole(p.grad) for name, p in model.named_parameters()})
        model.zero_grad()
        return step

    def expected(self, stock, *seeds):
        for seed in seeds or [0]:
            self.loss(stock, seed).backward()
        return self.gradients(stock)

    def check(self, model, expected, mesh=None, **options):
        self.loss(model, 0, mesh).backward()
        assert_same_step(self.gradients(model), expected, **options)

    @staticmethod
    def shard(model, mesh, *more, **options):
        """FSDP2 on each layer, on `more`, and on the root."""
        layers = [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
        for module in (*layers, *more, model):
            fully_shard(module, mesh=mesh, **options)
        return model

    @staticmethod
    def count_reduced():
        """On a rank: a list that from now on gets the size of each floating-point tensor given to `all_reduce`."""
        sizes, original = [], dist.all_reduce

        def all_reduce(tensor, *args, **kwargs):
            sizes.extend([tensor.numel()] if tensor.is_floating_point() and tensor.numel() > 1 else [])
            return original(tensor, *args, **kwargs)

        dist.all_reduce = all_reduce
        return sizes


@pytest.fixture
def kit():
    return Kit()
