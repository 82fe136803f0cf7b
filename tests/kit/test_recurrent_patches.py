"""Ways to patch the recurrent mixer of Jamba and Mamba: with a cache, each is exact or refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache
from transformers.models.jamba import modeling_jamba
from transformers.models.llama.modeling_llama import LlamaMLP

import spcore
from spcore import Patch
from spcore.testing import check_generation, example_model, run_ranks
from spcore.testing.comparison import TOLERANCE, relative_error
from spcore.testing.generation import generate_step

pytestmark = pytest.mark.timeout(60)

TINY = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts": 1,
    "num_experts_per_tok": 1,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "mamba_d_state": 4,
    "mamba_dt_rank": 2,
}
LISTED = ("mamba", "self_attn")
PROMPT = {"input_ids": torch.arange(3, 20)[None]}


def convolution(original, conv1d, hidden_states, *args, **kwargs):
    halo = conv1d.kernel_size[0] - 1
    return F.silu(spcore.causal_convolution(spcore.current_shard(), conv1d, hidden_states[0].T, halo=halo)).T[None]


def selective_scan(original, module, hidden_states, time_step, B, C, gate, *args, **kwargs):
    def scan(inputs, channels, state):
        rates = -module.A_log[channels].exp()
        state = rates.new_zeros(len(inputs[0]), *rates.shape) if state is None else state
        outs = []
        for x, step, b, c in zip(*(tensor.unbind(1) for tensor in inputs), strict=True):
            state = torch.exp(step[..., None] * rates) * state + (step * x)[..., None] * b
            outs.append((state * c).sum(-1))
        return torch.stack(outs, dim=1), state

    x, steps = hidden_states[0].T, F.softplus(time_step[0].T + module.dt_proj.bias)
    out = spcore.recurrent_scan(spcore.current_shard(), scan, [x, steps, B[0, :, None], C[0, :, None]])
    return (out + x * module.D).T[None] * F.silu(gate)


def gathered(original, module, hidden_states, *args, **kwargs):
    """Exact for one call, but it keeps nothing for the next."""
    shard = spcore.current_shard()
    return shard.split(original(module, shard.gather(hidden_states).clone()))


def gathered_convolution(original, conv1d, hidden_states, *args, **kwargs):
    shard = spcore.current_shard()
    return shard.split(original(conv1d, shard.gather(hidden_states.mT).mT, *args, **kwargs).mT).mT


HOME = "transformers.models.{model_type}.modeling_{model_type}"
CONVOLUTION = f"{HOME}.causal_conv1d_forward"
SCAN = Patch(f"{HOME}.mamba_scan_forward", selective_scan)
HELPERS = [Patch(CONVOLUTION, convolution), SCAN]
GATHERED = [Patch((modeling_jamba.JambaMambaMixer, "forward"), gathered)]


class Plugin:
    def __init__(self, patches, attention):
        tower = spcore.Tower(attention=attention)
        self.family = spcore.Family({"JambaModel": tower, "MambaModel": tower})
        self.patches = patches

    @spcore.hookimpl
    def spcore_detect(self, model):
        return self.family.detect(model)

    @spcore.hookimpl
    def spcore_patch(self, tower):
        return self.patches


@pytest.fixture
def register():
    yield lambda patches, attention=(): spcore.register_plugin(Plugin(patches, attention), "jamba")
    spcore.unregister_plugin("jamba")


@pytest.fixture(scope="module")
def stock():
    model = example_model("jamba", example=spcore.Example(config=TINY)).eval()
    mixer = model.model.layers[0].mamba  # a state that fades slowly, and counts, shows when it is lost
    mixer.A_log.data.fill_(-3.0)
    mixer.dt_proj.bias.data.fill_(0.5)
    return model


def assert_generates_as(stock, model, inputs=dict):
    (tokens, logits), (stock_tokens, stock_logits) = (
        generate_step(each, {**PROMPT, **inputs()}, 3) for each in (model, stock)
    )
    assert torch.equal(tokens, stock_tokens) and relative_error(logits, stock_logits) < TOLERANCE


def test_patched_functions_leave_the_callers_cache_to_stock(register, stock):
    def main():
        model = spcore.parallelize(copy.deepcopy(stock))
        assert_generates_as(stock, model, lambda: {"cache": DynamicCache(config=stock.config)})

    register(HELPERS, LISTED)
    run_ranks(main, 2, timeout=30)


def test_a_backends_function_does_not_stop_a_split_pass_from_filling_it(register):
    def main():
        model = spcore.parallelize(copy.deepcopy(llama))
        assert_generates_as(llama, model, lambda: {"past_key_values": DynamicCache()})
        return sum(spcore.explain(model).towers[0].tokens)

    llama = example_model("llama").eval()
    register([Patch(f"{HOME}.rotate_half", lambda original, x: original(x), device="cpu")])
    assert run_ranks(main, 2, timeout=30) == [17, 17]


@pytest.mark.parametrize(
    ("patches", "culprit"),
    [(GATHERED, "JambaMambaMixer.forward"), ([Patch(CONVOLUTION, gathered_convolution), SCAN], "conv1d_forward")],
    ids=["alone", "beside a patch that uses the cache"],
)
def test_an_unlisted_mixer_that_keeps_nothing_cannot_continue(register, stock, patches, culprit):
    @torch.no_grad()
    def main():
        model = spcore.parallelize(copy.deepcopy(stock))
        with pytest.raises(spcore.UnsupportedModelError, match=rf"{culprit} mixes tokens.*use_cache=False"):
            generate_step(model, PROMPT, 2)
        assert relative_error(model(**PROMPT).logits, stock(**PROMPT).logits) < TOLERANCE

    register(patches)
    main()  # on one rank, where nothing is exchanged
    run_ranks(main, 2, timeout=30)


def test_nor_does_attention_in_the_same_layer_hide_it(register):
    class ShiftedMLP(LlamaMLP):
        def forward(self, hidden_states):
            return super().forward(hidden_states + F.pad(hidden_states, (0, 0, 1, -1)))

    model = example_model("llama").eval()
    model.model.layers[1].mlp.__class__ = ShiftedMLP
    register([Patch((ShiftedMLP, "forward"), gathered)])
    with pytest.raises(spcore.UnsupportedModelError, match=r"ShiftedMLP\.forward mixes tokens"):
        generate_step(spcore.parallelize(model), PROMPT, 2)


@pytest.mark.parametrize("attention", [LISTED, ()], ids=["listed", "unlisted"])
def test_a_token_local_patch_may_use_the_layout(register, stock, attention):
    def counting(original, module, x):
        layout = spcore.current_shard().layout
        counts.append(int(layout.sum(torch.tensor(layout.counts[layout.rank]))))
        return original(module, x)

    def main():
        assert_generates_as(stock, spcore.parallelize(copy.deepcopy(stock)))
        return counts

    counts = []
    register([*HELPERS, Patch(f"{HOME}.JambaMLP.forward", counting)], attention)
    assert run_ranks(main, 2, timeout=30)[0] == [17, 17, 1, 1, 1, 1]


def test_the_kit_accepts_a_second_turn_that_stock_gets_right_only_without_a_cache(register, stock):
    register(HELPERS, LISTED)
    check_generation(stock, ranks=2, new_tokens=2)


def test_the_kit_accepts_a_second_turn_in_which_stock_raises():
    class NewTokensMask(spcore.Wrap):
        """Mamba hands its layers the padding of the cached tokens too."""

        def split(self, shard, arguments):
            mask = arguments.get("attention_mask")
            if mask is not None:
                arguments = {**arguments, "attention_mask": mask[:, shard.forward.past :]}
            return super().split(shard, arguments)

    class MambaPlugin(Plugin):
        @spcore.hookimpl
        def spcore_wrap(self, tower):
            return NewTokensMask()

    config = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "time_step_rank": 2}
    spcore.register_plugin(MambaPlugin(HELPERS, ("mixer",)), "mamba")
    try:
        check_generation(example_model("mamba", example=spcore.Example(config=config)), ranks=2, new_tokens=2)
    finally:
        spcore.unregister_plugin("mamba")


def test_the_kit_still_finds_a_wrong_second_turn(register, stock):
    def wrong_in_a_later_turn(original, *args, **kwargs):
        forward = spcore.current_shard().forward
        is_later_turn = 0 < forward.past < forward.shape[1] - 1
        return convolution(original, *args, **kwargs) * (2 if is_later_turn else 1)

    register([Patch(CONVOLUTION, wrong_in_a_later_turn), SCAN], LISTED)
    with pytest.raises(AssertionError, match="second turn, 1 ranks: the logits of step 0"):
        check_generation(stock, ranks=1, new_tokens=2)
