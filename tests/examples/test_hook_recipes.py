"""Each recipe on a split model against plain hooks on the stock one."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import spcore
from spcore.testing import assert_same_step, example_model, run_ranks, run_step

recipes = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/hook_recipes.py")))
SHAPES = [(2, 13), (1, 2)]  # the second leaves a rank without tokens


def draw(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0))


def batch_of(shape):
    return dict.fromkeys(("input_ids", "labels"), draw(128, *shape))


def on_three_ranks(check):
    def main():
        for shape in SHAPES:
            for checkpointed in (False, True):
                stock, model = (example_model("mixtral").train() for _ in range(2))
                if checkpointed:
                    model.gradient_checkpointing_enable()
                check(stock, spcore.parallelize(model), shape)

    run_ranks(main, 3, timeout=90)


def router(model):
    return model.model.layers[1].mlp.gate


@pytest.mark.slow
def test_feature_distillation():
    def check(stock, model, shape):
        batch, features = batch_of(shape), []
        target = draw(5, *shape, stock.config.hidden_size).float()
        stock.model.layers[0].mlp.register_forward_hook(lambda module, args, output: features.append(output))
        expected = stock(**batch).loss + F.mse_loss(features[0], target)
        actual = recipes.distillation_loss(model, model.model.layers[0].mlp, batch, target)
        (expected + actual).backward()
        torch.testing.assert_close(actual, expected)
        for mine, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-4, atol=1e-4)

    on_three_ranks(check)


def replay_whole(table):
    return lambda module, args, output: (output[0], output[0].gather(-1, table).softmax(-1), table)


@pytest.mark.slow
def test_router_replay():
    def check(stock, model, shape):
        choices = draw(1000, *shape, stock.config.num_local_experts).argsort()[..., :2]
        router(stock).register_forward_hook(replay_whole(choices.flatten(0, 1)))
        with recipes.replaying(router(model), choices):
            assert_same_step(run_step(model, batch_of(shape)), run_step(stock, batch_of(shape)))

    on_three_ranks(check)


def test_replay_from_a_table_of_all_tokens_is_refused_with_the_recipe():
    def main():
        stock, model, batch = example_model("mixtral"), spcore.parallelize(example_model("mixtral")), batch_of((2, 13))
        refusal = pytest.raises(spcore.SpcoreError, match=r"current_shard\(\)\.split")
        with router(model).register_forward_hook(replay_whole(draw(4, 26, 2))), refusal:
            model(**batch)
        assert_same_step(run_step(model, batch), run_step(stock, batch))

    run_ranks(main, 3, timeout=60)


def test_router_statistics():
    def check(stock, model, shape):
        experts, chosen = stock.config.num_local_experts, []
        router(stock).register_forward_hook(lambda module, args, output: chosen.append(output[2]))
        stock(**batch_of(shape))
        with recipes.counting(router(model), experts) as counts:
            loss = model(**batch_of(shape)).loss
        loss.backward()
        assert counts.tolist() == chosen[0].flatten().bincount(minlength=experts).tolist()

    on_three_ranks(check)
