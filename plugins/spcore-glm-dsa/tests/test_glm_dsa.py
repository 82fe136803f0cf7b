import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from spcore_glm_dsa import visiting
from spcore_glm_dsa.absorption import matrix_of
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

import spcore
from spcore.attention.kernels.sparse import sparse_kernel
from spcore.testing import (
    assert_same_step,
    check_family,
    check_generation,
    example_batch,
    example_model,
    run_ranks,
    run_step,
)

TYPES = ["glm_moe_dsa", "deepseek_v32"]
TAKES_4D_MASKS = hasattr(modeling_glm_moe_dsa, "create_causal_mask")
SMALL = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "first_k_dense_replace": 2}


@pytest.fixture
def stock():
    return example_model("glm_moe_dsa", **SMALL)


def text(rows, length, **more):
    tokens = torch.randint(3, 128, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": tokens, "labels": tokens, **more}


def assert_exact(ranks, cases):
    """`cases` maps a name to a model, a batch, and optionally another batch for the stock model."""
    expected = {name: run_step(case[0], case[-1]) for name, case in cases.items()}

    def on_rank():
        for name, (model, batch, *_) in cases.items():
            try:
                assert_same_step(run_step(spcore.parallelize(copy.deepcopy(model)), batch), expected[name])
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from error

    run_ranks(on_rank, ranks)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["kv_b_proj"], init_lora_weights=False, **options)
    return peft.inject_adapter_in_model(config, copy.deepcopy(model))


def test_glm(stock):
    check_family(stock, ranks=2, strategies=["ring"])


def test_deepseek():
    check_family("deepseek_v32", ranks=3, strategies=["ulysses"], cases=["plain"])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TYPES)
def test_family_everywhere(model_type, check_everywhere):
    check_everywhere(model_type)


def test_generation(stock, monkeypatch):
    monkeypatch.setattr(visiting, "_QUERIES_AT_ONCE", 16)
    check_generation(stock, ranks=2, new_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TYPES)
def test_generation_on_every_group_size(model_type):
    check_generation(model_type, ranks=(2, 3))


@pytest.mark.slow
def test_generation_with_more_ranks_than_tokens_and_a_wrapped_projection(stock):
    for layer in stock.model.layers:
        layer.self_attn.kv_b_proj = nn.Sequential(layer.self_attn.kv_b_proj, nn.Tanh())
    check_generation(stock, text(1, 2), ranks=3)


@pytest.mark.slow
@pytest.mark.every_version
def test_awkward_batches(stock):
    left, holes = torch.ones(1, 24, dtype=int), torch.ones(2, 24, dtype=int)
    left[0, :19] = holes[0, 3:9] = holes[1, 11] = holes[1, 20:] = 0
    offsets = torch.tensor([0, 12, 13, 24], dtype=torch.int32)
    cases = {
        "fewer tokens than ranks": (stock, text(1, 3)),
        "ranks that hold only padding": (stock, text(1, 24, attention_mask=left)),
        "holes, and targets predicted from padding": (stock, text(2, 24, attention_mask=holes)),
        "several strips": (stock, text(1, 150)),
    }
    documents = torch.bucketize(torch.arange(24), offsets, right=True)
    visible = (documents[:, None] == documents).tril()[None, None]
    packed = text(1, 24, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    cases["cu_seq_lens"] = stock, packed, text(1, 24, attention_mask=visible) if TAKES_4D_MASKS else packed
    if TAKES_4D_MASKS:
        scattered = torch.rand(2, 1, 24, 24, generator=torch.Generator().manual_seed(0)) < 0.4
        cases["any 4-D mask"] = stock, text(2, 24, attention_mask=scattered)
    assert_exact(4, cases)


@pytest.mark.slow
@pytest.mark.every_version
def test_wrapped_projections_stay_exact(stock):
    curved, hooked = copy.deepcopy(stock), copy.deepcopy(stock)
    for layer in curved.model.layers:
        layer.self_attn.kv_b_proj = nn.Sequential(layer.self_attn.kv_b_proj, nn.Tanh())
    hooked.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, out: out.sin())
    models = {"LoRA": with_lora(stock), "DoRA": with_lora(stock, use_dora=True), "curved": curved, "hooked": hooked}
    left = (torch.arange(21) > 14)[None]
    cases = {name: (model, text(1, 21)) for name, model in models.items()}
    assert_exact(2, {**cases, "a rank without keys": (curved, text(1, 21, attention_mask=left))})


def test_nothing_that_absorption_would_skip_is_dropped(stock):
    class Bounded(modeling_glm_moe_dsa.GlmMoeDsaAttention):
        def expand_kv(self, *latent):
            keys, values = super().expand_kv(*latent)
            return keys, values.tanh()

    subclassed, hooked = copy.deepcopy(stock), copy.deepcopy(stock)
    subclassed.model.layers[0].self_attn.__class__ = Bounded
    hooked.model.layers[0].self_attn.kv_b_proj.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))
    assert_exact(2, {"expand_kv": (subclassed, text(1, 21)), "a backward hook": (hooked, text(1, 21))})


def test_wrappers_are_not_taken_for_what_they_hold(stock):
    layer = stock.model.layers[0]
    layer.self_attn.indexer = checkpoint_wrapper(layer.self_attn.indexer)
    layer.self_attn, layer.mlp = checkpoint_wrapper(layer.self_attn), checkpoint_wrapper(layer.mlp)
    batch = text(1, 12)
    expected = run_step(stock, batch)
    assert_same_step(run_step(spcore.parallelize(stock), batch), expected)


def test_a_foreign_indexer_is_refused(stock):
    stock.model.layers[0].self_attn.indexer = nn.Identity()
    with pytest.raises(spcore.UnsupportedModelError, match="not one of transformers' indexers"):
        spcore.parallelize(stock)


def test_a_hook_on_one_rank_alone(stock):
    @torch.no_grad()
    def converse(model):
        output, logits = model.eval()(text(2, 7)["input_ids"], use_cache=True), []
        cache = next({name: output[name]} for name in ("cache", "past_key_values") if name in output)
        for length in (1, 12):
            logits.append(model(text(2, length)["input_ids"], **cache).logits)
        return torch.cat(logits, dim=1)

    expected = converse(stock)

    def on_rank():
        if dist.get_rank():
            stock.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
        assert (converse(spcore.parallelize(stock)) - expected).norm() < 1e-4 * expected.norm()

    run_ranks(on_rank, 2)


def test_lora_is_absorbed_unless_its_dropout_is_active(stock):
    projection, latent = with_lora(stock, lora_dropout=0.1).model.layers[0].self_attn.kv_b_proj, torch.randn(5, 16)
    assert matrix_of(projection.train(), latent) is None
    torch.testing.assert_close(latent @ matrix_of(projection.eval(), latent).T, projection(latent))


@pytest.mark.slow
@pytest.mark.every_version
def test_ties_resolve_alike_at_every_group_size():
    model = example_model("glm_moe_dsa", **SMALL, index_n_heads=1)  # half of all scores are exactly zero
    batch = example_batch(model)

    def on_rank():
        groups = [dist.new_group(list(range(size))) for size in (1, 2, 3)]
        steps = [run_step(spcore.parallelize(copy.deepcopy(model), g), batch) for g in groups[dist.get_rank() :]]
        for step in steps[1:]:
            assert_same_step(step, steps[0])

    run_ranks(on_rank, 3)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


def test_nothing_grows_as_the_length_squared(stock):
    model, length = spcore.parallelize(stock), 1500
    with Largest() as largest:
        model(**text(1, length)).loss.backward()
    assert largest.elements < length**2 / 4


def test_only_visible_latents_and_indexer_keys_travel(stock):
    config = stock.config

    def sent(batch):
        with (
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy,
            stock.model.layers[0].register_forward_pre_hook(lambda *_: spy.reset_mock()),  # the embeddings have moved
        ):
            stock(**batch)
        tensors = [op.tensor for call in spy.call_args_list for op in call.args[0] if op.op is dist.isend]
        return [tuple(tensor.shape) for tensor in tensors if tensor.ndim > 1]

    def on_rank():
        spcore.parallelize(stock)
        return sent(text(1, 64)), sent(text(2, 32))

    latent = config.kv_lora_rank + config.qk_rope_head_dim
    for one_document, a_row_each in run_ranks(on_rank, 2):
        assert [shape[1:] for shape in one_document] == [(config.index_head_dim,), (latent,), (latent,)]
        assert all(shape[0] <= 32 for shape in one_document)
        assert not a_row_each


def test_a_backend_is_asked_for_the_sparse_kernel(stock):
    asked = []

    class Backend:
        @spcore.hookimpl
        def spcore_kernel(self, config, device):
            asked.append((config.top_k, config.kv_heads, config.head_size, config.value_size, config.needs))

    spcore.register_plugin(Backend(), "watcher")
    try:
        run_step(spcore.parallelize(stock), text(1, 12))
    finally:
        spcore.unregister_plugin("watcher")
    assert asked == [(5, 1, 8, 8, {"indexer"}), (5, 1, 20, 16, {"sparse"})]


def test_a_forced_backend_may_decline_the_indexer(stock):
    class Backend:
        @spcore.hookimpl
        def spcore_kernel(self, config, device):
            return sparse_kernel if config.needs == {"sparse"} else None

    batch = text(1, 12)
    expected = run_step(stock, batch)
    spcore.register_plugin(Backend(), "attention-only")
    try:
        assert_same_step(run_step(spcore.parallelize(stock, backend="attention-only"), batch), expected)
    finally:
        spcore.unregister_plugin("attention-only")


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_stock(autocast):
    model = example_model("glm_moe_dsa", **SMALL, index_topk=64)  # every key, so that rounding flips no choice
    batch = text(2, 20)
    exact = run_step(model, batch).gradients

    def error(model):
        with torch.autocast("cpu", enabled=autocast):
            found = run_step(model, batch).gradients
        return sum((found[name] - grad).square().sum() for name, grad in exact.items() if grad is not None).sqrt()

    model = model if autocast else model.bfloat16()
    assert error(spcore.parallelize(copy.deepcopy(model))) < 2 * error(model)


def test_refusals_leave_the_model_usable(stock):
    batch, causal = text(1, 12), torch.ones(1, 1, 12, 12, dtype=bool).tril()
    expected = run_step(stock, batch)
    masks = {"has 3 heads": causal.expand(1, 3, -1, -1), "adds a bias": torch.randn(1, 1, 12, 12)}
    if not TAKES_4D_MASKS:
        masks = {"zeros and ones": torch.tensor([[1] * 6 + [2] * 6]), "2-D mask": causal}

    def on_rank():
        model = spcore.parallelize(stock)
        for message, mask in masks.items():
            with pytest.raises(spcore.SpcoreError, match=message):
                model(**batch, attention_mask=mask)
        assert_same_step(run_step(model, batch), expected)

    run_ranks(on_rank, 2)
