import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import spcore
from spcore.testing import assert_same_step, check_family, example_batch, example_model, run_ranks, run_step


def latent_layers(model):
    return [plan.latent for plan in spcore.explain(model).towers[0].layers.values()]


def hook_projections(model, hook, layers=(0, 1)):
    return [model.model.layers[index].self_attn.kv_b_proj.register_forward_hook(hook) for index in layers]


@pytest.fixture
def case():
    model = example_model("deepseek_v3")
    batch = example_batch(model, 64)
    return model, batch, run_step(model, batch)


def test_the_latent_travels_in_place_of_keys_and_values(case):
    model, batch, _ = case
    batch = {name: tensor.view(1, -1) for name, tensor in batch.items()}
    expected = run_step(model, batch)

    def sent():
        assert_same_step(run_step(spcore.parallelize(spcore.restore(model), strategy="ring"), batch), expected)
        return spcore.explain(model).sent_bytes, latent_layers(model)

    def run():
        compressed, layers = sent()
        assert layers == [True, True]
        hook_projections(model, lambda *_: None)
        expanded, layers = sent()
        assert layers == [False, False]
        assert compressed < expanded / 4

    run_ranks(run, 2)


def test_without_a_query_latent_and_with_halved_rotary():
    check_family(example_model("deepseek_v3", q_lora_rank=None, rope_interleave=False), ranks=2, cases=["reentrant"])


def test_a_hook_on_the_projection_takes_effect(case):
    model, batch, _ = case
    hook_projections(model, lambda module, args, output: output * 2, layers=[1])
    check_family(model, batch, ranks=2, strategies=["ring"], cases=["plain"])


def test_a_hook_on_one_rank_alone(case):
    model, batch, expected = case
    settings = {"max_new_tokens": 3, "do_sample": False}
    generated = model.generate(batch["input_ids"], **settings)

    def run():
        calls = []
        hook_projections(model, lambda *_: calls.append(1), layers=[1] * dist.get_rank())
        assert_same_step(run_step(spcore.parallelize(model, strategy="ring"), batch), expected)
        assert (len(calls), latent_layers(model)[1]) == (dist.get_rank(), False)
        assert torch.equal(model.generate(batch["input_ids"], **settings), generated)

    run_ranks(run, 2)


def test_lora_on_the_projection(case):
    peft = pytest.importorskip("peft")
    model, batch, _ = case
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False), model)
    check_family(model, batch, ranks=2, strategies=["ring"], cases=["plain"])


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize("separately", [False, True])
def test_sharded_weights(case, separately):
    model, batch, _ = case
    batch = {name: tensor.view(1, -1) for name, tensor in batch.items()}
    expected = run_step(model, batch)

    def run():
        mesh = init_device_mesh("cpu", (2,))
        spcore.parallelize(model, strategy="ring")
        for layer in model.model.layers:
            for module in [layer.self_attn.kv_b_proj] * separately + [layer]:
                fully_shard(module, mesh=mesh)
        step = run_step(fully_shard(model, mesh=mesh), batch)
        step.gradients = {name: grad.full_tensor() for name, grad in step.gradients.items()}
        assert_same_step(step, expected)
        assert latent_layers(model) == [not separately] * 2

    run_ranks(run, 2)


def test_the_cache_holds_the_latent(case):
    model, batch, _ = case

    def run():
        with torch.no_grad():
            output = spcore.parallelize(model.eval())(batch["input_ids"], use_cache=True)
        cache = next(output[name] for name in ("cache", "past_key_values") if name in output)
        return [sum(store.live.numel() for store in layer.stores.values()) for layer in cache.layers]

    latent_size = model.config.kv_lora_rank + model.config.qk_rope_head_dim
    assert run_ranks(run, 2) == [[2 * 32 * latent_size] * 2] * 2
