"""The private names of other libraries: all exist, all sit in `spcore.compat`, and a missing one is explained."""

import ast
import re
from functools import partial
from importlib.metadata import requires
from operator import attrgetter
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from packaging.requirements import Requirement
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import spcore
import spcore.compat.dynamo
from spcore.compat import distributed_config, fsdp
from spcore.compat.accelerate import ACCELERATE
from spcore.compat.deepspeed import DEEPSPEED
from spcore.compat.peft import PEFT
from spcore.compat.torch import TORCH
from spcore.compat.transformers import TRANSFORMERS
from spcore.testing import example_model, run_ranks

IDS = torch.arange(3, 12)[None]


def absent_names(library, samples):
    """samples: an object for each owner of a declared member."""
    found = [(samples[owner], name) for owner, name in library.members]
    found += [(pytest.importorskip(module), name) for module, name in library.module_names]
    absent = []
    for owner, name in found:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            absent.append(name)
    assert found
    return absent


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def test_torchs_names_exist():
    def rank():
        layer, stepped = sharded(nn.Linear(2, 2)), nn.Parameter(torch.ones(1))
        layer(torch.ones(2))
        (state,) = fsdp.all_states([layer])
        _apply_optimizer_in_backward(torch.optim.SGD, [stepped], {"lr": 1.0})
        samples = {
            "Module": nn.Linear(2, 2),
            "OptimizedModule": torch.compile(nn.Linear(2, 2), backend="eager"),
            "CheckpointWrapper": checkpoint_wrapper(nn.Linear(2, 2)),
            "Tensor": torch.ones(1),
            "stepped parameter": stepped,
            "BackwardCFunction": checkpoint(torch.sin, stepped, use_reentrant=True).grad_fn,
            "re-entrant checkpoint": checkpoint(torch.sin, stepped, use_reentrant=True).grad_fn,
            "OpOverload": torch.ops.aten.add.Tensor,
            "ProcessGroup": dist.group.WORLD,
            "DistributedDataParallel": DistributedDataParallel(nn.Linear(2, 2)),
            "sharded module": layer,
            "FSDPState": state,
            "FSDPParamGroup": fsdp.units(state)[0],
            "FSDPParam": fsdp.shards_of(fsdp.units(state)[0])[0],
        }
        assert absent_names(TORCH, samples) == []

    run_ranks(rank, 2)


def test_transformers_names_exist(tmp_path):
    example_model("llama").save_pretrained(tmp_path)

    def rank():
        sizes = transformers.DistributedConfig(tp_size=2)
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, distributed_config=sizes)
        model.gradient_checkpointing_enable()
        samples = {
            "PreTrainedConfig": model.config,
            "PreTrainedModel": model,
            "checkpointed layer": model.model.layers[0],
            "distributed model": model,
            "planned module": model.lm_head,
            "experts": example_model("qwen3_moe").model.layers[0].mlp.experts,
            "TransformersDeviceMesh": distributed_config.find_meshes([model]),
        }
        assert absent_names(TRANSFORMERS, samples) == []

    run_ranks(rank, 2)


def test_the_names_of_accelerate_and_peft_exist():
    assert absent_names(ACCELERATE, {"offloaded module": add_hook_to_module(nn.Linear(2, 2), AlignDevicesHook())}) == []
    assert absent_names(PEFT, {}) == []


def test_the_versions_in_the_messages_are_those_that_are_tested():
    required = {requirement.name: requirement for requirement in map(Requirement, requires("spcore"))}
    assert Requirement("transformers" + TRANSFORMERS.versions) == required["transformers"]
    pins = (Path(__file__).parents[2] / "requirements-dev.txt").read_text()
    for library in (TORCH, TRANSFORMERS, DEEPSPEED, ACCELERATE, PEFT):
        pinned = re.search(rf"^{library.name}[=~]=(\S+)", pins, re.MULTILINE)[1]
        assert pinned in Requirement(library.name + library.versions).specifier


def step(model, **options):
    model(input_ids=IDS, labels=IDS, **options).loss.backward()


def refusal(library, name):
    version = re.escape(__import__(library.name).__version__)
    return pytest.raises(spcore.SpcoreError, match=f"{name}`.*{library.name} {version}.*{library.versions}")


def test_a_missing_name_of_torch_stops_only_what_needs_it():
    def rank():
        del DistributedDataParallel._get_ddp_logging_data
        step(sharded(spcore.parallelize(example_model("llama"))))
        with refusal(TORCH, "_get_ddp_logging_data"):
            step(DistributedDataParallel(spcore.parallelize(example_model("llama"))))

        del FSDPParamGroup.post_backward
        model = spcore.parallelize(example_model("llama"))
        step(model)
        with refusal(TORCH, "post_backward"):
            step(sharded(spcore.parallelize(example_model("llama"))))

        del torch.autograd._is_checkpoint_valid
        with torch.no_grad():
            assert model(IDS).logits.isfinite().all()
        with refusal(TORCH, "_is_checkpoint_valid"):
            step(model)

    run_ranks(rank, 2, timeout=60)


def test_a_missing_name_of_transformers_stops_only_generation(monkeypatch):
    monkeypatch.delattr(transformers.GenerationMixin, "_get_stopping_criteria")
    model = spcore.parallelize(example_model("llama"))
    step(model)
    with refusal(TRANSFORMERS, "_get_stopping_criteria"):
        model.generate(IDS, max_new_tokens=1)


def test_a_missing_collector_stops_only_captured_outputs(monkeypatch):
    def renamed():
        raise TRANSFORMERS.missing("_active_collector", "outputs")

    monkeypatch.setattr(spcore.compat.transformers, "_collector", renamed)  # transformers itself needs the real name
    model = spcore.parallelize(example_model("llama"))
    step(model)
    with refusal(TRANSFORMERS, "_active_collector"):
        step(model, output_hidden_states=True)


def test_a_renamed_argument_of_peft_is_not_let_through(monkeypatch):
    home = peft.tuners.lora.model
    model = spcore.parallelize(peft.get_peft_model(example_model("llama"), peft.LoraConfig(r=2)))
    hook = home._adapter_names_pre_forward_hook
    monkeypatch.delattr(home, "_adapter_names_pre_forward_hook")
    step(model)
    model.base_model.model.model.layers[0].self_attn.q_proj.register_forward_pre_hook(
        partial(hook, adapter_for_each_row=["default"]), with_kwargs=True
    )
    with refusal(PEFT, "_adapter_names_pre_forward_hook"):
        step(model)


# Public in spite of the underscore: a named tuple's interface.
PUBLIC = {"_replace", "_fields", "_asdict", "_make"}
# A kernel's aten ops stay with the kernel.
KERNEL_OPS = re.compile(r"_scaled_dot_product_\w+")


def private_names(tree):
    """As attributes, in imports, and as strings that name an attribute."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self") | ast.Call(func=ast.Name(id="super"))):
                names = []
            case ast.Attribute(attr=name):
                names = [name]
            case ast.Import(names=aliases):
                names = [part for alias in aliases for part in alias.name.split(".")]
            case ast.ImportFrom(module=module, names=aliases):
                names = [] if module.startswith("spcore") else [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Constant(value=str(name)) if not getattr(node, "is_affix", False):
                names = [name]
            case _:
                names = []
        mark_affixes(node)
        yield from ((name, node.lineno) for name in names if re.fullmatch(r"_[A-Za-z]\w*", name))


def mark_affixes(node):
    """Pieces of f-strings, and what a name is searched for, are no names."""
    searches = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("endswith", "removesuffix")
    if searches or isinstance(node, ast.JoinedStr):
        for inner in ast.walk(node):
            inner.is_affix = True


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.keyword(arg=name):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "lazy"), attr=name, ctx=ast.Store()):
                yield name
            case ast.AnnAssign(target=ast.Name(id=name)):
                yield name


def foreign_names(sources):
    """The private names that a file uses and does not define."""
    trees = {path: ast.parse(text) for path, text in sources.items()}
    ours = {path: PUBLIC.union(defined_names(tree)) for path, tree in trees.items()}
    return [
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        for name, line in private_names(tree)
        if name not in ours[path] and not name.startswith("_spcore_") and not KERNEL_OPS.fullmatch(name)
    ]


def test_the_core_uses_foreign_private_names_only_in_compat():
    root = Path(spcore.__file__).parent
    sources = {path: path.read_text() for path in root.rglob("*.py") if path.parent.name != "compat"}
    assert foreign_names(sources) == []
    planted = "from torch._a import b\nm._c\ngetattr(m, '_d')\ndef _e(self): self._f = self._e"
    assert foreign_names({"x": planted}) == ["x:1: _a", "x:2: _c", "x:3: _d"]
