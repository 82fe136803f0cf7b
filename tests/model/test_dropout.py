"""Attention dropout and DropPath in a model, against the stock model under the very same draws."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import spcore
from spcore.attention.exchange import ring
from spcore.attention.kernels.dropout import keep_rule
from spcore.model.entry import drop_path
from spcore.testing import assert_same_step, enlarge_weights, example_batch, example_model, run_ranks, run_step

RATE = 0.375  # of attention dropout, and of no other


def step_and_seeds(model, batch):
    """A split step, and the seed of each attention in it."""
    with mock.patch.object(ring, "keep_rule", wraps=keep_rule) as spy:
        step = run_step(model, batch)
    return step, list(dict.fromkeys(call.args[1] for call in spy.call_args_list))


def stock_step(model, batch, seeds):
    """Eager attention drops what the split model has dropped."""
    seeds = list(seeds)

    def dropout(weights, p=0.5, training=True, inplace=False):
        if not (p and training):
            return weights
        assert p == RATE
        rows, length = batch["input_ids"].shape
        tokens = torch.arange(rows * length).view(rows, 1, length)
        heads = torch.arange(weights.numel() // (rows * length**2)).view(-1, 1, 1)
        kept = keep_rule(p, seeds.pop(0))(heads, tokens[..., None], tokens[:, :, None])
        return weights * kept.view(weights.shape) / (1 - p)

    model.set_attn_implementation("eager")
    with mock.patch.object(F, "dropout", dropout):
        step = run_step(model, batch)
    assert not seeds
    return step


def checkpointing(policy=None, **options):
    if policy is not None:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: policy)
    return lambda model: model.gradient_checkpointing_enable({"use_reentrant": False, **options})


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("model_type", "key", "strategy", "prepare"),
    [
        ("llama", "attention_dropout", "ring", checkpointing()),
        pytest.param("gpt_neo", "attention_dropout", "ulysses", None, marks=pytest.mark.slow),
        pytest.param("bloom", "attention_dropout", "ring", checkpointing(use_reentrant=True), marks=pytest.mark.slow),
        full("llama", "attention_dropout", "ulysses", checkpointing(CheckpointPolicy.PREFER_RECOMPUTE)),
        full("deepseek_v3", "attention_dropout", "ring", None),
        full("gpt_oss", "attention_dropout", "ulysses", None),
        full("falcon", "attention_dropout", "auto", None),
        full("gpt_neox_japanese", "attention_dropout", "auto", None),
        full("openai-gpt", "attn_pdrop", "auto", None),
        full("xglm", "attention_dropout", "auto", None),
        full("megatron-bert", "attention_probs_dropout_prob", "auto", None),
        full("roformer", "attention_probs_dropout_prob", "auto", None),
    ],
)
def test_attention_dropout_is_stocks_under_the_same_draws(model_type, key, strategy, prepare):
    if model_type == "falcon" and not hasattr(transformers.models.falcon.modeling_falcon, "eager_attention_forward"):
        pytest.skip("this version's Falcon applies no dropout")
    stock = example_model(model_type, **{key: RATE})
    batch = example_batch(stock)

    def main():
        torch.manual_seed(torch.distributed.get_rank())
        model = spcore.parallelize(copy.deepcopy(stock), strategy=strategy)
        if prepare is not None:
            prepare(model)
        step, seeds = step_and_seeds(model, batch)
        assert len(seeds) == stock.config.num_hidden_layers
        assert_same_step(step, stock_step(stock, batch, seeds))

    run_ranks(main, 2)


def test_the_draws_follow_the_seed_and_change_with_each_step():
    model = example_model("llama", attention_dropout=RATE)
    batch = example_batch(model)

    def main():
        spcore.parallelize(model)
        torch.manual_seed(1)
        first, second = (model(**batch).loss for _ in range(2))
        torch.manual_seed(1)
        assert model(**batch).loss == first != second

        # A model in training mode decodes with dropout too, and the ranks stay in step.
        prompt = batch["input_ids"][:1]
        cache = model(prompt, use_cache=True).past_key_values
        with torch.no_grad():
            logits = [model(prompt[:, :1], past_key_values=copy.deepcopy(cache)).logits + 0 for _ in range(2)]
        assert not torch.allclose(*logits)

        checkpointing(preserve_rng_state=False)(model)
        with pytest.raises(spcore.SpcoreError, match="preserve_rng_state"):
            model(**batch).loss.backward()
        return logits[0].tolist()

    first_rank, second_rank = run_ranks(main, 2)
    assert first_rank == second_rank


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param("deepseek_v4", marks=pytest.mark.slow),
        *map(full, ["glm_moe_dsa", "qwen4_text", "kolibri1_1", "minimax_m3_vl_text"]),
    ],
)
def test_a_sparse_familys_gradient_is_that_of_its_loss_under_fixed_draws(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the type")
    model = example_model(model_type, attention_dropout=RATE)
    batch = example_batch(model)
    attention = model.model.layers[-1].self_attn
    weights = [weight for weight in attention.parameters() if weight.ndim == 2]

    @torch.no_grad()
    def loss_at(shift):
        torch.manual_seed(0)
        for weight in weights:
            weight.mul_(1 + shift)
        loss = model(**batch).loss
        for weight in weights:
            weight.div_(1 + shift)
        return loss

    def main():
        spcore.parallelize(model)
        checkpointing()(model)
        torch.manual_seed(0)
        loss = model(**batch).loss
        loss.backward()
        with mock.patch("spcore.kit.shard.local_dropout", return_value=None):
            assert (loss_at(0) - loss).abs() > 1e-4
        # The median passes over a step in which a choice of keys or experts flips.
        slope = (torch.stack([loss_at(step * 1e-3) for step in range(-2, 4)]).diff() / 1e-3).median()
        derivative = sum((weight.grad * weight).sum() for weight in weights if weight.grad is not None)
        torch.testing.assert_close(derivative, slope, rtol=0.05, atol=2e-3)
        model.gradient_checkpointing_disable()
        return model.generate(batch["input_ids"][:1], max_new_tokens=2, do_sample=False).tolist()

    first_rank, second_rank = run_ranks(main, 2)
    assert first_rank == second_rank


def vision_model(model_type):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "image_size": 8, "patch_size": 4}
    config = transformers.AutoConfig.for_model(model_type, **sizes, intermediate_size=32, drop_path_rate=0.5)
    config.pos_embed_rescale = None  # DINOv3 would draw that too
    model = transformers.AutoModel.from_config(config).train()
    enlarge_weights(model)
    return model


@pytest.mark.parametrize(
    ("model_type", "ranks", "prepare"),
    [
        ("dinov2", 3, checkpointing()),
        full("dinov2", 1, checkpointing(use_reentrant=True)),
        full("beit", 2, None),
        full("dinov3_vit", 2, None),
    ],
)
def test_drop_path_draws_once_for_each_sample(model_type, ranks, prepare):
    stock = vision_model(model_type)
    batch = {"pixel_values": torch.randn(7, 3, 8, 8)}

    def main():
        torch.manual_seed(torch.distributed.get_rank())
        model = spcore.parallelize(copy.deepcopy(stock))
        if prepare is not None:
            prepare(model)
        with mock.patch.object(drop_path, "_factors_of_tokens", wraps=drop_path._factors_of_tokens) as spy:
            step = run_step(model, batch)
        seeds = list(dict.fromkeys(call.args[2] for call in spy.call_args_list))
        assert len(seeds) >= 2

        def replay(module, args):
            torch.manual_seed(seeds.pop(0))

        for module in filter(drop_path.scales_whole_samples, stock.modules()):
            module.register_forward_pre_hook(replay)
        assert_same_step(step, run_step(stock, batch))
        assert not seeds

    run_ranks(main, ranks)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x) if self.training else x


def test_drop_path_is_recognised_by_what_it_does():
    def recognised(function):
        return drop_path.scales_whole_samples(Calling(function).eval())

    assert recognised(lambda x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.999).div_(0.999))
    assert recognised(lambda x: x * (torch.rand(1, 1, 1) > 0.1))
    assert not recognised(lambda x: x * 2)
    assert not recognised(lambda x: F.dropout(x, 0.001))
    assert not recognised(lambda x: x * torch.rand(*x.shape[:2], 1))
    assert not recognised(lambda x: torch.where(torch.rand(len(x), 1, 1) < 0.001, x.mean(1, keepdim=True), x))


def test_a_checkpoint_that_hides_the_shard_from_drop_path_is_refused():
    model = vision_model("dinov2")
    module = model.encoder.layer[1].drop_path
    spcore.parallelize(model)
    module.forward = partial(checkpoint, module.forward, use_reentrant=True)
    with pytest.raises(spcore.SpcoreError, match="cannot follow"):
        model(torch.randn(2, 3, 8, 8)).last_hidden_state.sum().backward()
