"""The trainers whose rows share a prompt compute it once, and reach the weights that they reach without that."""

import pytest
import torch
from spcore_train import calls
from stacks import whole_weights
from trl_runs import Run, classes, save_models

import spcore
from spcore.testing import example_model, run_ranks


def train(folder, name, options):
    """The weights, and the tokens that each model's last pass has saved."""
    config = {"eval_strategy": "no", "max_steps": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    trainer = Run(folder, name, config, arguments={"sequence_parallel_options": options}).trainer(2)
    trainer.optimizer_cls_and_kwargs = (torch.optim.SGD, {"lr": 0.05})
    trainer.train()
    models = [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]
    return whole_weights(trainer.model), [spcore.explain(model).towers[0].saved_tokens for model in models]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GRPO", "DPO"])
def test_sharing_is_on_unless_the_user_turns_it_off_and_changes_no_weight(name, tmp_path):
    save_models(tmp_path)
    classes(name)  # imported before the ranks are forked
    (expected, unsaved), _ = run_ranks(train, 2, tmp_path, name, {"share_prefixes": False}, timeout=200)
    assert unsaved == [0, 0]
    for weights, saved in run_ranks(train, 2, tmp_path, name, {}, timeout=200):
        assert min(saved) > 0
        torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-5)


def step_under_the_launcher(model):
    calls.run_whole_outside_steps(spcore.parallelize(model, share_prefixes=True))
    tokens = torch.arange(3, 13).repeat(2, 1)
    with calls.step():
        model(tokens, labels=tokens).loss.backward()
    return spcore.explain(model).towers[0].saved_tokens


def test_the_launchers_hooks_do_not_keep_a_step_from_sharing():
    assert run_ranks(step_under_the_launcher, 2, example_model("llama"), timeout=100) == [10, 10]
