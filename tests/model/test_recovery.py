"""After an error on all ranks the next call is exact, and a selective checkpoint changes nothing."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import spcore
from spcore.attention.exchange import ring
from spcore.attention.kernels import merge
from spcore.testing import assert_same_step, example_model, run_ranks, run_step

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
GROUPS = [("ring", 3), ("ulysses", 2), ("hybrid", 4)]


def labelled(ids):
    return {"input_ids": ids, "labels": ids}


def out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError


def fails_on_second_use(original):
    uses = []
    return lambda *args: out_of_memory() if uses.append(None) or len(uses) == 2 else original(*args)


@pytest.mark.parametrize(("strategy", "ranks"), GROUPS)
def test_a_retry_after_running_out_of_memory(tokens, strategy, ranks):
    stock, long, short = example_model("llama"), labelled(tokens(1, 48)), labelled(tokens(1, 24))
    expected, kernel = run_step(stock, short), type(spcore.portable_kernel)

    def main():
        model = spcore.parallelize(copy.deepcopy(stock), strategy=strategy)
        run_step(model, short)
        places = [(kernel, "forward", out_of_memory), (kernel, "backward", out_of_memory)]
        places.append((merge.Softmax, "add", out_of_memory))
        if strategy == "ring":  # between two transfers, with the first still in flight
            places.append((ring, "unpack", fails_on_second_use(ring.unpack)))
        for owner, name, replacement in places:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
                patch.setattr(owner, name, replacement)
                run_step(model, long)
            assert_same_step(run_step(model, short), expected)

    run_ranks(main, ranks, timeout=60)


def selectively_checkpointed(model, kept):
    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if operator in kept else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    return model


@pytest.mark.parametrize(
    ("model_type", "strategy", "ranks"),
    [
        # Llama meets every strategy. The others, which add an op or an exchange of their own, meet one each.
        *(("llama", *group) for group in GROUPS),
        *(
            pytest.param(model_type, *group, marks=() if group[0] == chosen else pytest.mark.full)
            for model_type, chosen in [("gpt_oss", "hybrid"), ("qwen3_next", "ring"), ("glm_moe_dsa", "ulysses")]
            for group in GROUPS
        ),
    ],
)
def test_selective_checkpointing(tokens, model_type, strategy, ranks):
    stock, batch = example_model(model_type), labelled(tokens(1, 29))
    expected = run_step(stock, batch)

    def main():
        model = spcore.parallelize(copy.deepcopy(stock), strategy=strategy)
        selectively_checkpointed(model, {ATTENTION, aten.mm.default, aten.bmm.default})
        assert_same_step(run_step(model, batch), expected)

    run_ranks(main, ranks, timeout=60)


def test_a_patch_can_hide_results_that_it_overwrites_from_the_policy(tokens):
    def overwriting(original, module, x):
        with spcore.current_shard().hidden_from_checkpoint():
            factor = torch.ones(1, 1).mm(torch.ones(1, 1)).mul_(2)
        return original(module, x) * factor / 2

    class Plugin:
        @spcore.hookimpl
        def spcore_patch(self, tower):
            return [spcore.Patch("transformers.models.llama.modeling_llama.LlamaMLP.forward", overwriting)]

    model, batch = example_model("llama"), labelled(tokens(1, 9))
    expected = run_step(model, batch)
    spcore.register_plugin(Plugin(), "overwriting")
    try:
        selectively_checkpointed(spcore.parallelize(model), {aten.mm.default})
        assert_same_step(run_step(model, batch), expected)
    finally:
        spcore.unregister_plugin("overwriting")


@pytest.mark.slow
def test_a_policy_that_keeps_attention_saves_its_recomputation(tokens):
    def attention_calls(kept):
        model = selectively_checkpointed(spcore.parallelize(example_model("llama"), strategy="ring"), kept)
        run_step(model, labelled(tokens(1, 24)))
        with torch.profiler.profile() as profile:
            run_step(model, labelled(tokens(1, 24)))
        # A dispatch mode lists an op once more, above the call that does the work. A kept result has no such call.
        calls = [event for event in profile.events() if event.name == ATTENTION.name()]
        return sum(any(child.name.startswith("aten::empty") for child in call.cpu_children) for call in calls)

    for kept, recomputed in run_ranks(lambda: (attention_calls({ATTENTION}), attention_calls(set())), 2):
        assert recomputed == 2 * kept > 0
