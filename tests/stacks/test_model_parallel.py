"""Models that transformers has loaded with tensor or expert parallelism, against the stock model on one process."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

import spcore
from spcore.attention.exchange import ring
from spcore.testing import (
    Step,
    assert_same_step,
    enlarge_weights,
    example_batch,
    example_model,
    run_ranks,
    shrink_config,
)
from spcore.testing.generation import generate_step

pytest.importorskip("transformers.distributed.expert_parallel")

slow, full = pytest.mark.slow, pytest.mark.full
# Sizes that two tensor ranks and four expert ranks divide.
SETTINGS = {"glm_moe_dsa": {"num_attention_heads": 4, "num_key_value_heads": 4}}
EXPERTS = {"fsdp_size": 4, "ep_size": 4}
TENSOR = {"fsdp_size": 2, "tp_size": 2}
BOTH = {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}


@pytest.fixture
def saved(tmp_path):
    """Returns the stock model, and a function with which each rank loads its part."""

    def save(model_type, **config):
        stock = example_model(model_type, **{**SETTINGS.get(model_type, {}), **config})
        weights = stock.state_dict()
        if model_type == "qwen3_vl_moe":  # sharded, transformers loads its experts only from this layout
            weights.update({name: weight.mT.contiguous() for name, weight in weights.items() if ".experts." in name})
        stock.save_pretrained(tmp_path / model_type, state_dict=weights, save_original_format=False)
        attention = stock.config._attn_implementation
        load = partial(type(stock).from_pretrained, tmp_path / model_type, attn_implementation=attention)
        load()  # its imports, once for all ranks
        return stock, lambda **sizes: load(distributed_config=transformers.DistributedConfig(**sizes)).train()

    return save


def groups(data, sequence, tensor=1):
    return init_device_mesh("cpu", (data, sequence, tensor), mesh_dim_names=("dp", "sp", "tp"))


def text(length, seed=0, rows=1):
    tokens = torch.randint(3, 50, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": tokens}


def check(kit, stock, model, batches, mine=0, **arguments):
    """Group `mine` gets its one of the `batches`. The gradients are those of their mean loss."""
    losses = [stock(**batch, use_cache=False, **arguments).loss for batch in batches]
    (sum(losses) / len(losses)).backward()
    loss = model(**batches[mine], **arguments).loss
    loss.backward()
    expected = Step({"loss": losses[mine].detach()}, kit.gradients(stock).gradients)
    assert_same_step(Step({"loss": loss.detach()}, kit.gradients(model).gradients), expected)


def check_generation(stock, model, batch):
    expected, actual = (generate_step(each.eval(), batch, 4) for each in (stock, model))
    assert torch.equal(actual[0], expected[0])
    assert_same_step(Step({"logits": actual[1]}, {}), Step({"logits": expected[1]}, {}))
    stock.train()
    model.train()


FAMILIES = ["qwen3_moe", "gpt_oss", "deepseek_v3", "glm_moe_dsa", "qwen3_next", "qwen3_vl_moe"]


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(BOTH, id="both", marks=slow),
        pytest.param(EXPERTS, id="experts", marks=full),
        pytest.param(TENSOR, id="tensor", marks=full),
    ],
)
def test_families(kit, saved, model_type, sizes):
    stock, load = saved(model_type)
    batch = example_batch(stock)

    def rank():
        model = spcore.parallelize(load(**sizes))
        check(kit, stock, model, [batch])
        assert spcore.explain(model).ranks == sizes["fsdp_size"]
        assert not spcore.explain(model).whole
        # Some ranks have no token. With one key, the gradients of the queries and keys are rounding noise, in stock
        # too, so this is a token for which that noise is small.
        check(kit, stock, model, [text(1, seed=3) | {"shift_labels": torch.tensor([[5]])}])
        check_generation(stock, model, batch)

        spcore.parallelize(spcore.restore(model), tile_mlp=True, strategy="ring")
        model.gradient_checkpointing_enable()
        balancing = {"output_router_logits": True} if hasattr(stock, "router_aux_loss_coef") else {}
        check(kit, stock, model, [text(200)], **balancing)

    run_ranks(rank, 4, timeout=120)


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        pytest.param(EXPERTS, (2, 2, 1), id="experts over two groups"),
        pytest.param({"fsdp_size": 4, "ep_size": 2}, (1, 4, 1), id="experts over half a group", marks=full),
        pytest.param(BOTH, (2, 1, 2), id="groups of one", marks=full),
        pytest.param({"fsdp_size": 2, "dp_replicate_size": 2, "ep_size": 2}, (1, 4, 1), id="replicas", marks=full),
        pytest.param({"fsdp_size": 3, "ep_size": 3}, (1, 3, 1), id="three ranks", marks=slow),
        pytest.param({"fsdp_size": 4, "tp_size": 2, "ep_size": 8}, (2, 2, 2), id="all three axes", marks=full),
        pytest.param({"fsdp_size": 3, "tp_size": 2, "ep_size": 2}, (1, 3, 2), id="three by two", marks=full),
    ],
)
def test_meshes(kit, saved, sizes, shape):
    """The groups have different lengths, so each would choose another number of tiles, and decode for another time."""
    data, sequence, tensor = shape
    stock, load = saved("qwen3_moe", num_experts=2 * data * sequence * tensor)

    def rank():
        mesh = groups(*shape)
        mine = mesh["dp"].get_local_rank()
        model = spcore.parallelize(load(**sizes), mesh["sp"], tile_mlp=True)
        batches = [text(100 * sequence), text(2, seed=1)][:data]
        check(kit, stock, model, batches, mine, output_router_logits=True)
        model.gradient_checkpointing_enable()
        check(kit, stock, model, batches[::-1], mine)

        prompt = {"input_ids": text(12 - 9 * mine, seed=mine)["input_ids"], "max_new_tokens": 2 + 3 * mine}
        assert torch.equal(model.eval().generate(**prompt), stock.eval().generate(**prompt))

    run_ranks(rank, data * sequence * tensor, timeout=120)


@pytest.mark.parametrize("trained", [pytest.param("", marks=full), pytest.param(r"merger|layers\.1\.mlp", marks=slow)])
def test_text_in_one_group_and_images_in_another(kit, saved, trained):
    """With the first layer frozen, only the images bring a gradient to its experts."""
    stock, load = saved("qwen3_vl_moe")
    images, words = example_batch(stock), text(21)

    def rank():
        mesh = groups(2, 2)
        model = spcore.parallelize(load(**EXPERTS), mesh["sp"], tile_mlp=True)
        for name, parameter in (*stock.named_parameters(), *model.named_parameters()):
            parameter.requires_grad_(bool(re.search(trained, name)))
        mine = mesh["dp"].get_local_rank()
        check(kit, stock, model, [words, images], mine)
        model.gradient_checkpointing_enable()
        check(kit, stock, model, [images, words], mine)
        check_generation(stock, model, [images, words][mine])

    run_ranks(rank, 4, timeout=120)


def test_ranks_along_the_tensor_axis_act_as_one(kit, saved):
    stock, load = saved("llama", tie_word_embeddings=True)

    def rank():
        model = load(**TENSOR)
        mesh = groups(1, 2, 2)
        crooked, _ = dist.new_subgroups_by_enumeration([[0, 2], [1], [3]])
        for group, cause in [(dist.group.WORLD, "crosses"), (mesh["tp"], "crosses"), (crooked, "side by side")]:
            with pytest.raises(spcore.SpcoreError, match=cause):
                spcore.parallelize(model, group)
        with pytest.raises(spcore.SpcoreError, match="the whole model"):
            spcore.parallelize(model.model, mesh["sp"])

        spcore.parallelize(model, mesh["sp"])
        with pytest.raises(spcore.RankMismatchError, match="input_ids"):
            model(**text(9, seed=mesh["tp"].get_local_rank()))
        check(kit, stock, model, [kit.batch()])

        tokens = text(19, rows=2)["input_ids"]
        spcore.token_logprobs(model, input_ids=tokens).sum().backward()
        (stock(tokens, labels=tokens).loss * -tokens[:, 1:].numel()).backward()
        assert_same_step(kit.gradients(model), kit.gradients(stock))

        # Whatever their own seeds, they draw the same masks, and the first rank's tokens.
        torch.manual_seed(dist.get_rank())
        dropout = model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: torch.dropout(out, 0.5, True))
        with torch.no_grad():
            dropped = model(tokens, output_hidden_states=True).hidden_states[1]
        dropout.remove()
        torch.manual_seed(dist.get_rank())
        sampled = model.eval().generate(tokens, do_sample=True, max_new_tokens=6)
        torch.manual_seed(0)
        assert torch.equal(sampled, stock.eval().generate(tokens, do_sample=True, max_new_tokens=6))

        spcore.restore(model).train()
        check(kit, stock, model, [text(9), text(5, seed=1)], mesh["sp"].get_local_rank())
        return dropped

    first, *others = run_ranks(rank, 4, timeout=120)
    assert all(torch.equal(first, other) for other in others)


@slow
def test_a_model_without_a_data_axis(kit, saved):
    stock, load = saved("qwen3_moe")

    def rank():
        with pytest.raises(spcore.SpcoreError, match="pp_size=2"):
            spcore.parallelize(load(pp_size=2))
        model = spcore.parallelize(load(tp_size=2, ep_size=2))
        check(kit, stock, model, [text(9)])
        assert [part.what for part in spcore.explain(model).whole] == ["the sequence"]

    run_ranks(rank, 2, timeout=120)


@slow
@pytest.mark.parametrize("tile_mlp", [pytest.param(False, marks=full), True])
def test_the_guard_proves_the_rest_of_a_layer(kit, saved, tile_mlp):
    stock, load = saved("qwen3_moe")

    def rank():
        model = spcore.parallelize(load(**BOTH), tile_mlp=tile_mlp)
        layer = model.model.layers[1]
        for module in (layer.self_attn.q_proj, layer.mlp.experts.act_fn, layer.mlp.experts):
            mixer = module.register_forward_hook(lambda _, args, out: out.cumsum(-2))
            with pytest.raises(spcore.UnsupportedModelError, match="mixes tokens"):
                model(**text(9))
            mixer.remove()

        planned = layer.mlp.experts.forward
        layer.mlp.experts.forward = lambda *args: planned(*args)
        if not tile_mlp:  # which puts an override between the two, where the guard takes the plan out
            with pytest.raises(spcore.UnsupportedModelError, match="communicates"):
                model(**text(9))
            layer.mlp.experts.forward = planned
        check(kit, stock, model, [text(9)])

    run_ranks(rank, 4, timeout=120)


@slow
def test_only_copies_of_one_shard_are_compared(saved):
    _, load = saved("qwen3_moe")

    def rank():
        model = spcore.parallelize(load(dp_replicate_size=2, fsdp_size=2, ep_size=2))
        model(**text(9)).loss.backward()
        if dist.get_rank() == 3:
            model.model.layers[1].mlp.experts.down_proj.detach().to_local().add_(1)
        with pytest.raises(spcore.RankMismatchError, match=r"experts.down_proj .* ranks 1 and 3"):
            model(**text(9))

    run_ranks(rank, 4, timeout=120)


@slow
@pytest.mark.parametrize(
    "model_type", [pytest.param("qwen3_moe", marks=full), pytest.param("deepseek_v3", marks=full), "glm_moe_dsa"]
)
def test_lora(kit, saved, model_type):
    """PEFT shards one matrix of an adapter along the tensor axis, and FSDP2 knows of neither."""
    peft = pytest.importorskip("peft")
    stock, load = saved(model_type)
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"], init_lora_weights=False
    )
    stock = peft.get_peft_model(stock, config)

    def rank():
        model = peft.get_peft_model(load(**BOTH), config)
        adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        for name, weight in adapters.items():
            whole = stock.get_parameter(name).detach()
            is_sharded = isinstance(weight, DTensor)
            weight.detach().copy_(
                distribute_tensor(whole, weight.device_mesh, weight.placements) if is_sharded else whole
            )
        spcore.parallelize(model)
        check(kit, stock, model, [text(30)])

        if dist.get_rank() == 3:
            next(weight for weight in adapters.values() if isinstance(weight, DTensor)).detach().to_local().add_(1)
        with pytest.raises(spcore.RankMismatchError, match=r"lora_.* ranks 1 and 3"):
            model(**text(9))

    run_ranks(rank, 4, timeout=120)


@pytest.mark.parametrize("model_type", [pytest.param("qwen3", marks=slow), pytest.param("qwen3_vl_moe", marks=full)])
def test_accumulation_of_the_heads_norms(kit, saved, model_type):
    """Qwen3's plan has a rule for them, which sums an earlier gradient again. Qwen3-VL's has none."""
    stock, load = saved(model_type)

    def rank():
        model = spcore.parallelize(load(**TENSOR).eval()).train()  # `train` chooses the norms' kernels anew
        expected = kit.expected(stock, 0, 1)
        kit.loss(model, 0).backward()
        kit.loss(model, 1).backward()
        assert_same_step(kit.gradients(model), expected)

        (kit.loss(model, 0) + kit.loss(model, 1)).backward()
        assert_same_step(kit.gradients(model), expected)

        model.set_requires_gradient_sync(False)
        kit.loss(model, 0).backward()
        model.set_requires_gradient_sync(True)
        kit.loss(model, 1).backward()
        assert_same_step(kit.gradients(model), expected)

        if model_type == "qwen3":  # the rule works again
            kit.check(spcore.restore(model), kit.expected(stock))

    run_ranks(rank, 4, timeout=120)


@slow
def test_accumulation_without_a_data_axis(kit, saved):
    stock, load = saved("qwen3")

    def rank():
        model = load(tp_size=2)
        kit.check(model, kit.expected(stock))  # the rule has hooked the weights before spcore comes
        spcore.parallelize(model)
        for seed in (0, 1):
            kit.loss(model, seed).backward()
        assert_same_step(kit.gradients(model), kit.expected(stock, 0, 1))

    run_ranks(rank, 2, timeout=120)


@slow
def test_a_gradient_that_the_plan_leaves_partial_is_refused(kit, tmp_path):
    """Apertus' activation has weights, and sees only this rank's columns."""
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "pad_token_id": 0}
    config = transformers.ApertusConfig(**sizes, num_attention_heads=4, num_key_value_heads=4, initializer_range=0.2)
    stock = transformers.ApertusForCausalLM(config).float()
    stock.save_pretrained(tmp_path)

    def rank():
        model = type(stock).from_pretrained(tmp_path, distributed_config=transformers.DistributedConfig(**TENSOR))
        spcore.parallelize(model.train())
        with pytest.raises(spcore.UnsupportedModelError, match=r"different gradients for .*act_fn\.alpha"):
            model(**text(12)).loss.backward()

    run_ranks(rank, 4, timeout=120)


@slow
def test_a_new_head_must_be_equal_along_the_tensor_axis(saved, tmp_path):
    saved("llama")

    def loss(seed):
        torch.manual_seed(seed)
        sizes = transformers.DistributedConfig(**TENSOR)
        model = transformers.LlamaForSequenceClassification.from_pretrained(
            tmp_path / "llama", distributed_config=sizes
        )
        return spcore.parallelize(model)(text(12)["input_ids"], labels=torch.tensor([1])).loss.item()

    def rank():
        with pytest.raises(spcore.RankMismatchError, match=r"different values of score\.weight"):
            loss(dist.get_rank())
        return loss(0)

    assert len(set(run_ranks(rank, 4, timeout=120))) == 1


@slow
def test_one_pass_through_two_calls_with_reentrant_checkpoints_is_refused(kit, saved):
    stock, load = saved("qwen3_moe")

    def rank():
        model = spcore.parallelize(load(fsdp_size=2, ep_size=2))
        model.gradient_checkpointing_enable({"use_reentrant": True})
        for loss in [kit.loss(model, 0), kit.loss(model, 1)]:
            loss.backward()
        assert_same_step(kit.gradients(model), kit.expected(stock, 0, 1))
        with pytest.raises(spcore.SpcoreError, match="use_reentrant=False"):
            (kit.loss(model, 0) + kit.loss(model, 1)).backward()

    run_ranks(rank, 2, timeout=120)


@slow
@pytest.mark.parametrize("model_type", [pytest.param("deepseek_v3", marks=full), "glm_moe_dsa"])
def test_the_latent_is_not_expanded_along_the_tensor_axis(kit, saved, model_type):
    stock, load = saved(model_type)

    def rank():
        model = spcore.parallelize(load(**TENSOR), strategy="ring")
        check(kit, stock, model, [text(9)])  # so that the guard has seen the layers
        given, linear = [], torch.nn.functional.linear

        def recording(inputs, weight, bias=None):
            if isinstance(weight, DTensor) and weight.shape == stock.model.layers[0].self_attn.kv_b_proj.weight.shape:
                given.append(inputs.shape[:-1].numel())
            return linear(inputs, weight, bias)

        torch.nn.functional.linear = recording
        check(kit, stock, model, [text(100)])
        assert set(given) == {stock.config.kv_lora_rank}  # the identity, and never the tokens

    run_ranks(rank, 4, timeout=120)


@full
def test_the_tensor_axis_draws_attention_dropout_apart_for_its_own_heads(saved):
    _, load = saved("llama", attention_dropout=0.5)

    def rank():
        model = spcore.parallelize(load(**TENSOR))
        with mock.patch.object(ring, "keep_rule", wraps=ring.keep_rule) as spy:
            loss = model(**text(9)).loss
        loss.backward()
        return spy.call_args.args[1], loss.item()

    seeds, losses = zip(*run_ranks(rank, 4, timeout=120), strict=True)
    assert seeds[0] == seeds[2] != seeds[1] == seeds[3] and len(set(losses)) == 1


@full
def test_both_towers_of_an_encoder_decoder_are_split_by_token_beside_a_tensor_axis(kit, tmp_path):
    torch.manual_seed(0)
    stock = transformers.T5GemmaForConditionalGeneration(shrink_config(transformers.T5GemmaConfig()))
    enlarge_weights(stock)
    stock.set_attn_implementation("eager")
    stock.save_pretrained(tmp_path)
    batch = {**text(19, rows=2), "labels": text(7, seed=1, rows=2)["labels"]}

    def rank():
        options = {"attn_implementation": "eager", "distributed_config": transformers.DistributedConfig(**TENSOR)}
        model = spcore.parallelize(type(stock).from_pretrained(tmp_path, **options).train())
        check(kit, stock, model, [batch])
        assert [(split.by, split.why) for split in spcore.explain(model).splits] == [("token", "")] * 2

    run_ranks(rank, 4, timeout=120)
