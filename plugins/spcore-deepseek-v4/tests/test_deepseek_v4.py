import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

import spcore
from spcore.testing import assert_same_step, check_family, check_generation, example_model, run_ranks, run_step

IS_SUPPORTED = hasattr(modeling, "compress_kv")
PUBLISHED_PROPORTIONS = {
    "sliding_window": 128,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
    "index_topk": 16,
}


def tiny_model(**config):
    if not IS_SUPPORTED:
        pytest.skip("this version of transformers is refused")
    model = example_model("deepseek_v4", **config)
    for module in model.modules():
        if isinstance(module, modeling.DeepseekV4HashRouter):  # a new table sends every token to expert 0
            module.tid2eid.random_(module.num_experts, generator=torch.Generator().manual_seed(0))
    return model


@pytest.fixture
def stock():
    return tiny_model()


def text(rows, length, **more):
    tokens = torch.randint(3, 128, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": tokens, "labels": tokens, **more}


def assert_exact(stock, ranks, batches, prepare=spcore.parallelize):
    expected = {name: run_step(stock, batch) for name, batch in batches.items()}

    def on_rank():
        model = prepare(stock)
        for name, batch in batches.items():
            try:
                assert_same_step(run_step(model, batch), expected[name])
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from error

    run_ranks(on_rank, ranks)


def test_training(stock):
    check_family(stock, ranks=2, strategies=["ring"], cases=["padded", "packed", "checkpointed"])


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_training_in_every_case(stock, ranks):
    check_family(stock, ranks=ranks)


@pytest.mark.slow
def test_generation(stock, monkeypatch):
    monkeypatch.setattr("spcore_deepseek_v4.visiting._QUERIES_AT_ONCE", 16)
    monkeypatch.setattr("spcore_deepseek_v4.visiting._LEAST_SPARE", 1)
    check_generation(stock, ranks=2, new_tokens=4)


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_generation_on_every_group_size(stock, ranks):
    check_generation(stock, ranks=ranks)


@pytest.mark.full
def test_generation_with_more_ranks_than_tokens(stock):
    check_generation(stock, text(1, 1), ranks=3, new_tokens=7)


@pytest.mark.slow
def test_awkward_batches(stock):
    left, holes = torch.ones(1, 24, dtype=int), torch.ones(3, 24, dtype=int)
    left[0, :19] = holes[0, 3:9] = holes[1, 11] = holes[1, 20:] = holes[2] = 0
    batches = {
        "no complete group": text(2, 1, labels=None),
        "fewer tokens than ranks": text(1, 2),
        "ranks that hold only padding": text(1, 24, attention_mask=left),
        "holes, and a row of padding": text(3, 24, attention_mask=holes),
        "as many rows as tokens and streams": text(4, 4),
        "a window on both sides": text(2, 24, is_causal=False),
        "positions that start late": text(1, 24, position_ids=torch.arange(50, 74)[None]),
    }
    assert_exact(stock, 3, batches)


@pytest.mark.slow
def test_published_proportions():
    assert_exact(tiny_model(**PUBLISHED_PROPORTIONS), 2, {"several groups of 128": text(1, 411)})


@pytest.mark.full
def test_window_only_layers():
    check_family(tiny_model(layer_types=["sliding_attention"] * 3), ranks=2)


@torch.no_grad()
def test_documents_marked_by_offsets(stock):
    tokens = text(1, 30)["input_ids"]
    expected = torch.cat([stock(document).logits for document in tokens.split([13, 1, 16], dim=1)], dim=1)
    offsets = torch.tensor([0, 13, 14, 30], dtype=torch.int32)
    model = spcore.parallelize(stock)
    running_on, restarting_once = torch.arange(30)[None], torch.cat([torch.arange(13), torch.arange(17)])[None]
    for positions in (None, running_on, restarting_once):
        logits = model(tokens, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
        assert (logits - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
def test_turns_of_any_length_on_a_split_cache(stock):
    tokens = text(2, 120)["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, :7] = mask[0, 41:44] = mask[1, 38:52] = 0
    stock.eval()
    with torch.no_grad():
        expected = stock(tokens, attention_mask=mask).logits

    def on_rank():
        model, cache, start = spcore.parallelize(stock), None, 0
        for stop in (40, 41, 46, 119, 120):
            with torch.inference_mode() if stop == 40 else torch.no_grad():
                output = model(tokens[:, start:stop], attention_mask=mask[:, :stop], cache=cache, use_cache=True)
                assert (output.logits - expected[:, start:stop]).norm() < 1e-4 * expected[:, start:stop].norm()
            cache, start = output.cache, stop

        entries = max(mask.sum(1)) // 2
        for name in ("entries", "indexer keys"):
            filled = cache.layers[1].state[name].any(-1).sum(1)
            assert filled.max() <= math.ceil(entries / 3)
        with pytest.raises(spcore.SpcoreError, match="another number of cached tokens"), torch.no_grad():
            model(tokens[:, :1], cache=cache)

    run_ranks(on_rank, 3)


@pytest.mark.full
def test_a_prompt_that_fills_a_cache_can_be_trained_on(stock):
    assert_exact(stock, 2, {"prompt": text(1, 21, use_cache=True)})


@pytest.mark.full
def test_lora_on_all_linear_layers(stock):
    peft = pytest.importorskip("peft")
    # PEFT takes the grouped `o_a_proj` for a plain linear layer, and fails on it.
    names = {name for name, module in stock.model.named_modules(prefix="model") if type(module) is torch.nn.Linear}
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False)
    assert_exact(peft.inject_adapter_in_model(config, stock), 3, {"text": text(1, 33), "short": text(1, 2)})


@pytest.mark.full
def test_fsdp(stock):
    batch = text(1, 33)
    expected = run_step(stock, batch)

    def on_rank():
        mesh = init_device_mesh("cpu", (2,))
        for layer in spcore.parallelize(stock).model.layers:
            fully_shard(layer, mesh=mesh)
        step = run_step(fully_shard(stock, mesh=mesh), batch)
        step.gradients = {name: None if grad is None else grad.full_tensor() for name, grad in step.gradients.items()}
        assert_same_step(step, expected)

    run_ranks(on_rank, 2)


@pytest.mark.slow
def test_a_selective_checkpoint_that_keeps_products(stock):
    def checkpointed(model):
        contexts = partial(
            create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.bmm.default]
        )
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        return spcore.parallelize(model)

    assert_exact(stock, 2, {"text": text(1, 33)}, checkpointed)


@pytest.mark.full
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_stock(autocast):
    # Every entry and expert is chosen, so that rounding flips no choice.
    model = tiny_model(index_topk=64, num_experts_per_tok=4)
    batch = text(2, 20)
    exact = run_step(model, batch).gradients

    def error(model):
        with torch.autocast("cpu", enabled=autocast):
            found = run_step(model, batch).gradients
            model.generate(batch["input_ids"], max_new_tokens=3)
        return sum((found[name] - grad).square().sum() for name, grad in exact.items() if grad is not None).sqrt()

    model = model if autocast else model.bfloat16()
    stock_error = error(model)
    for split_error in run_ranks(lambda: error(spcore.parallelize(copy.deepcopy(model))), 2):
        assert split_error < 2 * stock_error


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@pytest.mark.slow
def test_nothing_grows_as_the_length_squared():
    model, length = spcore.parallelize(tiny_model(**PUBLISHED_PROPORTIONS)), 3000
    with Largest() as largest:
        model(**text(1, length)).loss.backward()
    assert largest.elements < length**2 / 8  # a score for each token and entry would be twice that


def test_only_halos_and_pooled_entries_travel(stock):
    def on_rank():
        model = spcore.parallelize(stock)
        with (
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy,
            model.model.layers[1].register_forward_pre_hook(lambda *_: spy.reset_mock()),
        ):
            model(**text(1, 128))
        tensors = [op.tensor for call in spy.call_args_list for op in call.args[0] if op.op is dist.isend]
        return sum(len(tensor) for tensor in tensors if tensor.ndim > 1)

    # A rank has 64 tokens in at most two stretches. They make 32 entries, 32 pooled keys and 13 coarse entries.
    halos = 2 * (3 + 3 + 3 + 4 + 3)
    for rows_sent in run_ranks(on_rank, 2):
        assert 0 < rows_sent <= 32 + 32 + 13 + halos


def test_a_backend_is_asked_for_every_kernel(stock):
    asked = set()

    class Backend:
        @spcore.hookimpl
        def spcore_kernel(self, config, device):
            asked.add((config.masking, config.top_k, *config.needs))

    spcore.register_plugin(Backend(), "watcher")
    try:
        run_step(spcore.parallelize(stock), text(1, 12))
    finally:
        spcore.unregister_plugin("watcher")
    assert asked == {("local", None), ("none", None), ("none", 2, "indexer"), ("none", 2, "sparse")}


def test_refusals_leave_the_model_usable(stock):
    batch, causal = text(1, 12), torch.ones(1, 1, 12, 12, dtype=bool).tril()
    expected = run_step(stock, batch)
    masks = [
        ("zeros and ones", torch.tensor([[1] * 6 + [2] * 6])),
        ("2-D mask", causal),
        ("2-D attention mask", {"sliding_attention": causal, "compression": torch.arange(13)[None]}),
    ]

    def on_rank():
        model = spcore.parallelize(stock)
        for message, mask in masks:
            with pytest.raises(spcore.SpcoreError, match=message):
                model(**batch, attention_mask=mask)
        attention = model.model.layers[1].self_attn
        for module, hook in [
            (attention.compressor.indexer, lambda module, args, indices: indices.clamp(max=0)),
            (attention.compressor.indexer, lambda module, args, indices: torch.zeros(1, 6, 2, dtype=int)),
            (attention.compressor, lambda module, args, output: (output[0], output[1].logical_not())),
        ]:
            with module.register_forward_hook(hook), pytest.raises(spcore.SpcoreError, match="choice of entries"):
                model(**batch)
        with attention.compressor.register_forward_hook(lambda module, args, output: (output[0] * 1, output[1])):
            assert_same_step(run_step(model, batch), expected)

    run_ranks(on_rank, 2)


def test_rotary_frequencies_that_follow_the_length_are_refused():
    model = tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(spcore.SpcoreError, match="fixed kind of rotary scaling"):
        spcore.parallelize(model)(**text(1, 12))


def test_a_compressor_that_pools_by_itself_is_refused(stock):
    def pool_alone(hidden_states, *args, **kwargs):
        return hidden_states.new_zeros(1, 1, 1, 16), torch.zeros(1, 0, 1, dtype=bool)

    stock.model.layers[2].self_attn.compressor.forward = pool_alone
    with pytest.raises(spcore.SpcoreError, match="own functions for its compressor"):
        spcore.parallelize(stock)(**text(1, 12))


@pytest.mark.skipif(IS_SUPPORTED, reason="this version of transformers is split")
def test_an_older_transformers_is_refused():
    with pytest.raises(spcore.UnsupportedModelError, match="Upgrade transformers"):
        spcore.parallelize(example_model("deepseek_v4"))
