import copy
import math
from unittest import mock

import pytest
import spcore_qwen4
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import CONFIG_MAPPING

import spcore
from spcore.testing import (
    assert_same_step,
    check_family,
    check_generation,
    example_batch,
    example_model,
    run_ranks,
    run_step,
)

pytestmark = pytest.mark.skipif("qwen4_moe" not in CONFIG_MAPPING, reason="this transformers has no Qwen4")

EOS = 2
SPARSE_ONLY = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}


def tiny(model_type="qwen4_moe_text", **config):
    """As initialised, a delta net's state fades within a token or two, and would hide a fault at a shard's edge."""
    model = example_model(model_type, **config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-4, -1, len(parameter))
    return model


def sparse_only(**config):
    return tiny("qwen4_text", **{**SPARSE_ONLY, **config})


def text(rows, length, **more):
    tokens = torch.randint(3, 128, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": tokens, "labels": tokens, **more}


def assert_exact(ranks, cases):
    expected = {name: run_step(*case) for name, case in cases.items()}

    def on_rank():
        for name, (model, batch) in cases.items():
            try:
                assert_same_step(run_step(spcore.parallelize(copy.deepcopy(model)), batch), expected[name])
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from error

    run_ranks(on_rank, ranks)


def test_training():
    check_family(tiny(), ranks=2, strategies=["ring"], cases=["padded", "packed", "checkpointed"])


def test_generation():
    check_generation(tiny(), ranks=2, new_tokens=4)


@pytest.mark.slow
def test_images():
    check_family(tiny("qwen4"), ranks=3, strategies=["ulysses"], cases=["plain"])


@pytest.mark.full
@pytest.mark.parametrize("model_type", spcore_qwen4.examples)
def test_training_of_every_type(model_type):
    check_family(tiny(model_type), ranks=3, strategies=["ring"])


@pytest.mark.full
@pytest.mark.parametrize("model_type", spcore_qwen4.examples)
def test_generation_of_every_type(model_type):
    check_generation(tiny(model_type), ranks=3)


@pytest.mark.full
def test_other_group_sizes():
    check_family(tiny(), ranks=(1, 2, 4), strategies=["ulysses"])
    check_generation(tiny(), ranks=(1, 4))


@pytest.mark.slow
def test_awkward_batches():
    left, holes = torch.ones(1, 24, dtype=int), torch.ones(3, 24, dtype=int)
    left[0, :19] = holes[0, 3:16] = holes[1, 1::2] = holes[2] = 0
    with_eos = text(1, 24)
    with_eos["input_ids"][0, [0, 2, 5, 6, 11, 13]] = EOS
    model = tiny()
    assert_exact(
        4,
        {
            "fewer tokens than ranks, and than a group has": (model, text(1, 2)),
            "ranks that hold only padding": (model, text(1, 24, attention_mask=left)),
            "groups around holes, and an empty row": (model, text(3, 24, attention_mask=holes)),
            "n-grams that restart at the edges of shards": (model, with_eos),
            "groups longer than a shard": (sparse_only(indexer_compress_ratio=7, indexer_budget=7), text(1, 24)),
            "groups of one token": (sparse_only(indexer_compress_ratio=1), text(2, 13)),
            "no unfinished group": (sparse_only(), text(1, 24, include_tail=False)),
            "several strips": (sparse_only(), text(1, 150)),
        },
    )


@pytest.mark.slow
def test_packed_documents_equal_separate_runs():
    model, lengths = tiny().model, [10, 9, 1, 1, 2, 17]  # the third document ends at a shard's edge
    tokens = text(1, sum(lengths))["input_ids"]
    expected = torch.cat([model(part, use_cache=False)[0] for part in tokens.split(lengths, dim=1)], dim=1)
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    collated = {
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "seq_idx": torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].int(),
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
    }

    def on_rank():
        torch.testing.assert_close(spcore.parallelize(model)(tokens, **collated)[0], expected, rtol=1e-4, atol=1e-5)

    run_ranks(on_rank, 2)


@pytest.mark.slow
def test_turns_of_any_length_continue_unfinished_groups():
    model = tiny(indexer_compress_ratio=4, indexer_budget=8).eval()
    turns = [2, 1, 14, 1, 1, 5, 9, 1]
    tokens = text(2, sum(turns))["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, :1] = mask[0, 5:9] = mask[1, 20:22] = mask[1, 24:31] = 0

    @torch.no_grad()
    def converse(model):
        cache, logits, length = None, [], 0
        for turn in tokens.split(turns, dim=1):
            length += turn.shape[1]
            output = model(turn, attention_mask=mask[:, :length], cache=cache, use_cache=True)
            cache = output.cache
            logits.append(output.logits)
        return torch.cat(logits, dim=1)[mask.bool()], cache

    expected, _ = converse(model)

    def on_rank():
        logits, cache = converse(spcore.parallelize(model))
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
        most_groups = int(mask.sum(1).max()) // 4
        assert cache.layers[1].state["pooled keys"].shape[1] <= math.ceil(most_groups / 3)

    run_ranks(on_rank, 3)


@pytest.mark.full
def test_lora_on_all_linear_layers():
    peft = pytest.importorskip("peft")
    model = tiny()
    names = [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False), model)
    assert_exact(2, {"LoRA": (model, text(1, 21))})


@pytest.mark.slow
def test_a_selective_checkpoint_that_keeps_all_products():
    model, batch = sparse_only(indexer_budget=258), text(1, 300)  # enough keys for the CPU's fused op
    expected = run_step(model, batch)
    aten = torch.ops.aten
    kept = [aten.mm.default, aten.mm.out, aten.bmm.out, aten._scaled_dot_product_flash_attention_for_cpu.default]
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(kept)})
    run_ranks(lambda: assert_same_step(run_step(spcore.parallelize(model), batch), expected), 2)


@pytest.mark.full
def test_fsdp2():
    model, batch = tiny(), text(1, 21)
    expected = run_step(model, batch).gradients

    def on_rank():
        for module in (*model.model.layers, model):
            fully_shard(module)
        spcore.parallelize(model)(**batch).loss.backward()
        for name, parameter in model.named_parameters():
            assert (parameter.grad is None) == (expected[name] is None), name
            if parameter.grad is not None:
                assert (parameter.grad.full_tensor() - expected[name]).norm() <= 1e-4 * expected[name].norm(), name

    run_ranks(on_rank, 2)


@pytest.mark.full
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_stock(autocast):
    model = tiny(indexer_budget=24, num_experts_per_tok=4)  # all groups and experts, so that rounding flips no choice
    batch = text(2, 20)
    exact = run_step(model, batch).gradients

    def error(model):
        with torch.autocast("cpu", enabled=autocast):
            found = run_step(model, batch).gradients
            model.generate(batch["input_ids"], max_new_tokens=3)
        return sum((found[name] - grad).square().sum() for name, grad in exact.items() if grad is not None).sqrt()

    model = model if autocast else model.bfloat16()
    assert error(spcore.parallelize(copy.deepcopy(model))) < 2 * error(model)


@pytest.mark.full
def test_ties_resolve_alike_at_every_group_size():
    model = sparse_only(indexer_n_heads=1)  # half of all scores are exactly zero
    batch = example_batch(model)

    def on_rank():
        alone = [dist.new_group([rank]) for rank in range(3)][dist.get_rank()]
        models = [spcore.parallelize(copy.deepcopy(model), group) for group in (alone, None)]
        assert_same_step(*(run_step(each, batch) for each in models))
        texts = [each.eval().generate(batch["input_ids"], max_new_tokens=6, do_sample=False) for each in models]
        assert torch.equal(*texts)

    run_ranks(on_rank, 3)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@pytest.mark.slow
def test_nothing_grows_as_the_length_squared():
    model, length = spcore.parallelize(sparse_only()), 3000
    with Largest() as largest:
        model(**text(1, length)).loss.backward()
    assert largest.elements < length**2 / 6  # stock's scores alone have a third of it for each head


@pytest.mark.slow
def test_no_rank_holds_all_hidden_states():
    model = tiny(hc_count=16)  # so that the streams are the widest tensor
    batch = text(1, 256)

    def on_rank():
        spcore.parallelize(model)(**text(1, 8))  # the guard's copies are not the step's
        with Largest() as largest:
            model(**batch).loss.backward()
        return largest.elements

    assert max(run_ranks(on_rank, 2)) < 256 * 16 * model.config.hidden_size


def test_only_halos_pooled_keys_and_visible_keys_travel():
    model = sparse_only()
    config = model.config

    def sent(batch):
        with (
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy,
            model.model.layers[0].register_forward_pre_hook(lambda *_: spy.reset_mock()),  # the embeddings have moved
        ):
            model(**batch)
        tensors = [op.tensor for call in spy.call_args_list for op in call.args[0] if op.op is dist.isend]
        return [tuple(tensor.shape) for tensor in tensors if tensor.ndim > 1]

    def on_rank():
        spcore.parallelize(model)
        return sent(text(1, 64)), sent(text(2, 32))

    for (*halos, pooled, keys), a_row_each in run_ranks(on_rank, 2):
        assert sum(shape[0] for shape in halos) <= 2 * (config.indexer_compress_ratio - 1)  # for two runs of tokens
        assert pooled[0] <= 11 and pooled[1] == config.indexer_head_dim
        assert keys[0] <= 32 and keys[1] == 2 * config.num_key_value_heads * config.head_dim
        assert not a_row_each


def test_a_backend_is_asked_for_the_indexer_and_the_sparse_kernel():
    asked = []

    class Backend:
        @spcore.hookimpl
        def spcore_kernel(self, config, device):
            asked.append((config.top_k, config.kv_heads, config.head_size, config.needs))

    spcore.register_plugin(Backend(), "watcher")
    try:
        run_step(spcore.parallelize(sparse_only()), text(1, 12))
    finally:
        spcore.unregister_plugin("watcher")
    assert asked == [(2, 1, 12, {"indexer"}), (2 * 3 + 2, 2, 16, {"sparse"})]


def test_refusals_leave_the_model_usable():
    model, batch = sparse_only(), text(1, 12)
    expected = run_step(model, batch)
    causal = torch.ones(1, 1, 12, 12, dtype=bool).tril()
    refused = [
        ("zeros and ones", {"attention_mask": torch.tensor([[1] * 6 + [2] * 6])}),
        ("zeros and ones", {"attention_mask": {"indexed_attention": causal}}),
        ("2-D mask", {"attention_mask": causal}),
        ("softcap", {"softcap": 2.0}),
    ]

    def on_rank():
        spcore.parallelize(model)
        for message, arguments in refused:
            with pytest.raises(spcore.SpcoreError, match=message):
                model(**batch, **arguments)
        assert_same_step(run_step(model, batch), expected)

    run_ranks(on_rank, 2)


def test_attention_that_bypasses_the_interface_is_refused():
    model = sparse_only()
    model.model.layers[0].self_attn.forward = lambda hidden_states, *args, **kwargs: (hidden_states, None)
    with pytest.raises(spcore.UnsupportedModelError, match="without transformers' attention interface"):
        spcore.parallelize(model)(**text(1, 8))
