"""The guard refuses code that a shard would change, by name, and leaves everything else as it found it."""

import copy
import re
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import spcore
from spcore.model.guard.probe import Probe
from spcore.model.guard.sandbox import WeightsKept
from spcore.testing import assert_same_step, example_batch, example_model, run_ranks, run_step

WIDTH = 48
DTYPES = [torch.float32, torch.bfloat16]


def shift(x):
    return F.pad(x, (0, 0, 1, -1))


class After(nn.Module):
    """Applies `change` to what `inner` returns."""

    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, x):
        return self.change(self.inner(x))


class Convolution(nn.Module):
    def __init__(self, kernel=3, weight=None):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, kernel, padding=kernel - 1, groups=WIDTH, bias=False)
        if weight is not None:
            nn.init.constant_(self.conv.weight, weight)

    def forward(self, x):
        return x + self.conv(x.mT)[..., : x.shape[1]].mT


class LearnedPlaces(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(4096, WIDTH))

    def forward(self, x):
        return x + self.table[: x.shape[1]]


class Router(nn.Module):
    """Each token goes to one of four experts. `limit(tokens)` is how many an expert takes."""

    def __init__(self, limit=lambda tokens: tokens):
        super().__init__()
        self.gate, self.limit = nn.Linear(WIDTH, 4), limit
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3)) for _ in range(4))

    def forward(self, x):
        flat = x.flatten(0, 1)
        choice, out = self.gate(flat).argmax(-1), torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            mine = torch.arange(len(flat))[choice == number][: self.limit(len(flat))]
            out[mine] = expert(flat[mine])
        return out.view_as(x)


class SampleNoise(nn.Module):
    def forward(self, x):
        return x + x.new_empty(len(x), 1, 1).bernoulli_(0.999) if self.training else x


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scale", linear.weight.detach().abs().amax(1, keepdim=True) / 127)
        self.weight = nn.Parameter((linear.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return F.linear(x, self.weight * self.scale)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.lengths, self.last = [], None

    def forward(self, x):
        self.calls += 1
        self.lengths.append(x.shape[1])
        self.last = x.shape[1]
        return x


def with_declared_capacity():
    router = Router()
    router.expert_capacity = 4096
    return router


def with_own_rotary():
    module = nn.Sequential(nn.Identity())
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    module[0].rotary = LlamaRotaryEmbedding(example_model("llama", rope_parameters=rope).config)
    return module


def changed(change, dtype=torch.float32, model_type="llama"):
    """Only the last of three layers is changed."""
    model = example_model(model_type, num_hidden_layers=3)
    model.model.layers[2].mlp = After(model.model.layers[2].mlp, change)
    return model.to(dtype)


def refusal(name, words="mixes tokens"):
    return pytest.raises(spcore.UnsupportedModelError, match=re.escape(f"`{name}") + ".*" + words)


FAULTS = {
    "shift": (lambda: shift, "mixes tokens"),
    "shift from the future": (lambda: lambda x: x.roll(-1, 1), "mixes tokens"),
    "shift without a gradient": (lambda: lambda x: x + shift(x).detach(), "mixes tokens"),
    "faint mean": (lambda: lambda x: x + 1e-6 * x.mean(1, keepdim=True), "mixes tokens"),
    "running sum": (lambda: lambda x: x.cumsum(1), "mixes tokens"),
    "largest value": (lambda: lambda x: x / x.abs().max(), "mixes tokens"),
    "length": (lambda: lambda x: x / x.shape[1], "mixes tokens"),
    "first token": (lambda: lambda x: torch.cat([-x[:, :1], x[:, 1:]], 1), "mixes tokens"),
    "distant shift": (lambda: lambda x: x + F.pad(x, (0, 0, 40, 0))[:, : x.shape[1]], "mixes tokens"),
    "convolution": (Convolution, "mixes tokens"),
    "convolution of zeros": (lambda: Convolution(weight=0.0), "mixes tokens"),
    "learned places of zeros": (LearnedPlaces, "mixes tokens"),
    "late positions": (lambda: lambda x: x * (1 + torch.arange(x.shape[1]) // 8192)[:, None], "numbers its tokens"),
    "capacity": (lambda: Router(lambda tokens: max(64, tokens // 2)), "capacity"),
    "declared capacity": (with_declared_capacity, "capacity"),
    "rotary by the longest": (with_own_rotary, "largest position"),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_parallelize_refuses_a_fault_in_one_layer(fault, dtype):
    make, words = FAULTS[fault]
    model = changed(make(), dtype)
    with refusal("model.layers.2.mlp", words):
        spcore.parallelize(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_innermost_offender_is_named():
    with refusal("model.layers.2.mlp.change` (Convolution)"):
        spcore.parallelize(changed(Convolution()))


@pytest.mark.parametrize("projection", ["q_proj", "o_proj"])
@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_mixing_inside_attention_is_refused(model_type, projection):
    model = example_model(model_type)
    attention = model.model.layers[1].self_attn
    name = projection if getattr(attention, projection, None) else "q_b_proj"
    setattr(attention, name, After(getattr(attention, name), shift))
    with refusal(f"model.layers.1.self_attn.{name}"):
        spcore.parallelize(model)


@pytest.mark.parametrize(
    ("model_type", "path"),
    [
        ("qwen3_next", "model.layers.0.linear_attn.out_proj"),
        ("qwen3_next", "model.layers.0.input_layernorm"),
        ("falcon", "transformer.h.1.mlp"),
        ("glm_moe_dsa", "model.layers.1.post_attention_layernorm"),
        ("llama", "model.norm"),
        ("llava", "model.vision_tower.encoder.layers.0.mlp"),
        ("llava", "model.multi_modal_projector.linear_1"),
    ],
)
def test_all_else_that_runs_on_a_shard_is_proved(model_type, path):
    model = example_model(model_type)
    model.set_submodule(path, After(model.get_submodule(path), shift))
    with refusal(path):
        spcore.parallelize(model)


def test_a_head_that_mixes_is_refused():
    model = example_model("llama")
    model.lm_head = After(model.lm_head, shift)
    with refusal("lm_head"):
        run_step(spcore.parallelize(model), example_batch(model))


def test_a_setting_of_one_layer_makes_it_a_kind_of_its_own():
    class Optional(nn.Module):
        def __init__(self, shifts):
            super().__init__()
            self.shifts = shifts

        def forward(self, x):
            return shift(x) if self.shifts else x

    model = example_model("llama")
    for number, layer in enumerate(model.model.layers):
        layer.mlp = After(layer.mlp, Optional(number == 1))
    with refusal("model.layers.1.mlp.change"):
        spcore.parallelize(model)


def test_a_wider_kernel_makes_a_kind_of_its_own():
    model = example_model("llama")
    for layer, kernel in zip(model.model.layers, (1, 2), strict=True):
        layer.mlp = After(layer.mlp, Convolution(kernel))
    with refusal("model.layers.1.mlp.change"):
        spcore.parallelize(model)


def replace_forward(mlp):
    original = mlp.forward
    mlp.forward = lambda x: shift(original(x))


def bind_forward(mlp):
    mlp.forward = MethodType(lambda self, x: shift(type(self).forward(self, x)), mlp)


def hook_that_records(mlp):
    seen = []
    mlp.register_forward_hook(lambda module, args, output: seen.append(1) or shift(output))


def hook_in_place(mlp):
    seen = []

    def hook(module, args, output):
        seen.append(output.data.copy_(shift(output)))

    mlp.register_forward_hook(hook)


LATE_CHANGES = [
    replace_forward,
    bind_forward,
    hook_that_records,
    hook_in_place,
    lambda mlp: mlp.register_forward_pre_hook(lambda module, args: shift(args[0])),
    lambda mlp: setattr(mlp, "act_fn", After(mlp.act_fn, shift)),
]


@pytest.mark.parametrize("change", LATE_CHANGES)
def test_a_change_after_the_first_call_is_refused(change):
    model = spcore.parallelize(example_model("llama"))
    batch = example_batch(model)
    model(**batch)
    change(model.model.layers[1].mlp)
    for _ in range(2):
        with refusal("model.layers.1.mlp"):
            model(**batch)


def test_parallelize_refuses_a_hook_that_can_only_be_there_to_change_things():
    model = example_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: shift(output))
    with refusal("model.layers.0.mlp"):
        spcore.parallelize(model)


def test_recording_hooks_see_no_probe():
    model, lengths = example_model("llama"), []
    modules = [model.model.embed_tokens, model.model.layers[0], model.model.layers[0].mlp, model.model.norm]

    def record(module, args, output):
        lengths.append(output.shape[1])
        return output

    for module in modules:
        module.register_forward_hook(record)
    spcore.parallelize(model)
    assert not lengths
    with torch.inference_mode():
        model(torch.ones(1, 20, dtype=torch.long))
    assert lengths == [20] * 4
    assert all(list(module._forward_hooks.values()) == [record] for module in modules)


def test_training_alone_may_be_refused():
    model = spcore.parallelize(changed(SampleNoise()))
    batch = example_batch(model)
    with refusal("model.layers.2.mlp.change", "one random draw"):
        model(**batch)
    assert model.eval()(**batch).loss.isfinite()


def test_batch_statistics_are_refused_in_training():
    class Normalised(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.mT).mT

    model = spcore.parallelize(changed(Normalised(WIDTH)).eval())
    with refusal("model.layers.2.mlp.change"):
        model.train()(**example_batch(model))
    assert model.model.layers[2].mlp.change.num_batches_tracked == 0


def with_lora():
    import peft

    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.2, use_dora=True)
    return peft.get_peft_model(example_model("llama"), config)


@pytest.mark.parametrize("target", ["q_proj", "lm_head"])
@pytest.mark.parametrize(
    ("argument", "settings", "given"),
    [
        ("alora_offsets", {"alora_invocation_tokens": [9, 10]}, {}),
        ("adapter_names", {}, {"adapter_names": ["default", "__base__"]}),
    ],
)
def test_adapters_that_go_by_batch_row_are_refused(argument, settings, given, target):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=[target], **settings)
    model = peft.get_peft_model(spcore.parallelize(example_model("llama")), config).eval()
    tokens = torch.arange(32).view(2, 16)
    with pytest.raises(spcore.UnsupportedModelError, match=argument):
        model(input_ids=tokens, **given)
    with spcore.unsplit(model):
        assert model(input_ids=tokens, **given).logits.isfinite().all()


def with_int8():
    model = example_model("llama")
    for layer in model.model.layers:
        layer.mlp.up_proj, layer.self_attn.v_proj = Int8Linear(layer.mlp.up_proj), Int8Linear(layer.self_attn.v_proj)
    return model


def with_steering():
    model, vector = example_model("llama"), torch.randn(WIDTH)
    model.model.layers[0].register_forward_hook(lambda module, args, output: output + vector.to(output))
    return model


def with_checkpoint_wrappers():
    model = example_model("llama")
    model.model.layers = nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    return model


HARMLESS = {
    "lora": with_lora,
    "int8": with_int8,
    "steering": with_steering,
    "checkpoint wrappers": with_checkpoint_wrappers,
    "dropout": lambda: changed(nn.Dropout(0.5)),
    "noise": lambda: changed(lambda x: x + torch.randn_like(x)),
    "pointwise convolution": lambda: changed(Convolution(kernel=1)),
    "router": lambda: changed(Router()),
    "mixtral": lambda: example_model("mixtral", router_jitter_noise=0.1),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("change", HARMLESS)
def test_token_local_changes_pass(change, dtype):
    model = spcore.parallelize(HARMLESS[change]().to(dtype))
    assert model(**example_batch(model)).loss.isfinite()


def test_a_choice_that_rounding_tips_is_no_fault():
    class Tipping(nn.Module):
        """Like a router near a tie: with another number of tokens, a few take another way."""

        def forward(self, x):
            return torch.where((x[..., :1] * 1e4 * x.shape[1]).sin() > 0.99, -x, x)

    model = spcore.parallelize(changed(Tipping()))
    assert model(**example_batch(model)).loss.isfinite()


def test_a_probe_leaves_no_trace():
    model = changed(nn.Sequential(nn.Dropout(0.5), Counting()))
    nn.init.zeros_(model.model.layers[0].mlp.down_proj.weight)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    parameters = list(model.parameters())
    spcore.parallelize(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert all(old is new and new.grad is None for old, new in zip(parameters, model.parameters(), strict=True))
    counting = model.model.layers[2].mlp.change[1]
    assert (counting.lengths, counting.last) == ([], None)


def test_a_probe_in_the_first_call_disturbs_neither_autocast_nor_capture():
    stock = example_model("llama").eval()
    model = spcore.parallelize(copy.deepcopy(stock)).train()
    batch = {**example_batch(stock), "output_hidden_states": True}
    with torch.autocast("cpu", torch.bfloat16):
        first, second = model(**batch), model(**batch)
    assert len(first.hidden_states) == 3
    assert all(map(torch.equal, first.hidden_states, second.hidden_states))
    first.loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_each_kind_is_proved_once(monkeypatch):
    proved, prove = [], Probe.prove
    monkeypatch.setattr(Probe, "prove", lambda self, *args: proved.append(self.module) or prove(self, *args))
    model = spcore.parallelize(example_model("llama", num_hidden_layers=6))
    for length in (9, 30):
        run_step(model, example_batch(model, length))
    assert proved == [model.model.layers[0], model.model.norm]


def test_a_model_on_the_meta_device_is_proved_in_its_first_call():
    loaded = changed(shift)
    model = spcore.parallelize(copy.deepcopy(loaded).to("meta")).to_empty(device="cpu")
    model.load_state_dict(loaded.state_dict())
    with refusal("model.layers.2.mlp"):
        model(**example_batch(model))


def test_compiled_layers_are_proved_without_compiling():
    graphs = []
    model = changed(shift)
    model.model.layers[2].mlp.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    with refusal("model.layers.2.mlp"):
        spcore.parallelize(model)
    assert not graphs


@pytest.mark.slow
def test_ranks_agree_with_sharded_weights_and_empty_shards():
    stock, faulty = example_model("llama").double(), changed(Convolution(weight=0.0))  # see `exact` on float64
    tokens = torch.tensor([[5, 6]])
    batch = {"input_ids": tokens, "labels": tokens}
    expected = run_step(stock, batch)

    def sharded(model, **options):
        model = copy.deepcopy(model)
        for module in (*model.model.layers, model):
            fully_shard(module, **options)
        return spcore.parallelize(model)

    def rank():
        with refusal("model.layers.2.mlp"):
            sharded(faulty)(**batch)
        assert sharded(stock, mp_policy=MixedPrecisionPolicy(torch.bfloat16))(**batch).loss.isfinite()
        step = run_step(sharded(stock), batch)
        step.gradients = {name: gradient.full_tensor() for name, gradient in step.gradients.items()}
        assert_same_step(step, expected)

        model = spcore.parallelize(copy.deepcopy(stock))
        handle = model.model.layers[1].register_forward_hook(lambda module, args, output: batch and shift(output))
        with refusal("model.layers.1"):
            model(**batch)
        handle.remove()
        assert_same_step(run_step(model, batch), expected)

    run_ranks(rank, 3)


def test_the_dry_run_can_unpack_a_quantised_weight():
    packed = nn.ParameterList([nn.Parameter(torch.tensor([0x21], dtype=torch.uint8), requires_grad=False)])
    with WeightsKept(packed):
        assert (packed[0] >> 4).tolist() == [2]


def test_the_dry_run_keeps_the_weights_of_a_model_that_rescales_them_in_its_first_call():
    model = example_model("llama")

    class Rescaling(type(model.model)):
        is_rescaled = False

        def forward(self, input_ids, **kwargs):
            if not self.is_rescaled:
                self.norm.weight.div_(2)
                self.is_rescaled = True
            return super().forward(input_ids, **kwargs)

    model.model.__class__ = Rescaling
    before = model.model.norm.weight.clone()
    spcore.parallelize(model)
    assert torch.equal(model.model.norm.weight, before) and not model.model.is_rescaled
