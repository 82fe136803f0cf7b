"""A parallel model looks like the stock one, disturbs no other, and can be copied, saved and restored."""

import copy
import gc
import inspect
import threading
import types
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers

import spcore
from spcore.testing import assert_same_step, example_model, run_ranks, run_step
from spcore.testing.families import enable_checkpointing


def outline(model):
    modules = [(name, type(module)) for name, module in model.named_modules()]
    config = model.config.to_dict(), model.config._attn_implementation
    return modules, list(model.state_dict()), config, inspect.signature(model.forward), repr(model)


def test_the_model_looks_the_same_and_restore_removes_everything(tokens):
    def attributes(model):
        return [{name: id(value) for name, value in vars(module).items()} for module in model.modules()]

    def main():
        model = example_model("llama")
        before, stock_attributes, config = outline(model), attributes(model), model.config
        assert spcore.parallelize(model) is model
        output = model(tokens(), labels=tokens())
        assert output.logits is None and "cache" not in output and "past_key_values" not in output
        output.loss.backward()
        assert outline(model) == before and model.config is config
        assert spcore.restore(model) is model
        assert attributes(model) == stock_attributes
        if dist.get_rank() == 0:
            assert model(tokens(), labels=tokens()).logits is not None

    run_ranks(main, 2)


def test_other_models_are_untouched_even_with_the_same_config_and_at_the_same_time(tokens):
    def main():
        batch = {"input_ids": tokens(), "labels": tokens()}
        first, second = example_model("llama"), example_model("llama", num_attention_heads=4, num_key_value_heads=1)
        twin = type(first)(first.config)
        expected = [run_step(model, batch) for model in (first, second, twin)]
        during = []

        def run_twin_meanwhile(module, args):
            thread = threading.Thread(target=lambda: during.append(run_step(twin, batch)))
            thread.start()
            thread.join()

        spcore.parallelize(first), spcore.parallelize(second)
        if dist.get_rank() == 0:
            first.model.embed_tokens.register_forward_pre_hook(run_twin_meanwhile)
            assert_same_step(run_step(twin, batch), expected[2])
        for model, reference in zip((first, second), expected, strict=False):
            assert_same_step(run_step(model, batch), reference)
        assert bool(during) == (dist.get_rank() == 0)
        for step in during:
            assert_same_step(step, expected[2])

    run_ranks(main, 2)


def test_a_deep_copy_is_an_independent_parallel_model(tokens):
    def main():
        batch = {"input_ids": tokens(), "labels": tokens()}
        model = example_model("llama")
        expected = run_step(model, batch)
        run_step(spcore.parallelize(model), batch)
        reference = copy.deepcopy(model)
        for parameter in spcore.restore(model).parameters():
            parameter.data.zero_()
        step = run_step(reference, batch)
        assert_same_step(step, expected)
        assert step.tokens["model"] == expected.tokens["model"] / 2
        gone = weakref.ref(model)
        del model, parameter
        gc.collect()
        assert gone() is None

    run_ranks(main, 2)


@pytest.mark.slow
def test_a_saved_model_is_a_plain_checkpoint(tokens, tmp_path):
    def train_and_save(model, folder):
        model(tokens(), labels=tokens()).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        logits = model.eval()(tokens()).logits.detach()
        model.save_pretrained(folder)
        return logits

    logits, _ = run_ranks(lambda: train_and_save(spcore.parallelize(example_model("llama")), tmp_path / "split"), 2)
    train_and_save(example_model("llama"), tmp_path / "stock")
    assert (tmp_path / "split/config.json").read_text() == (tmp_path / "stock/config.json").read_text()
    split, stock = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("split", "stock"))
    torch.testing.assert_close(split.state_dict(), stock.state_dict())
    torch.testing.assert_close(split(tokens()).logits, logits, atol=1e-4, rtol=1e-4)


def test_the_whole_embeddings_are_freed_before_the_backward_pass(tokens):
    def main():
        model, whole = spcore.parallelize(example_model("llama")), []
        model.model.embed_tokens.register_forward_hook(lambda module, args, output: whole.append(weakref.ref(output)))
        enable_checkpointing(model)
        gc.disable()
        loss = model(tokens(), labels=tokens()).loss
        return whole[-1]() is None and loss.requires_grad

    assert run_ranks(main, 2) == [True, True]


def test_detect_works_on_the_meta_device():
    config = example_model("llama").config
    with torch.device("meta"):
        found = spcore.detect(transformers.AutoModelForCausalLM.from_config(config))
    [tower] = found.towers
    assert (tower.name, tower.plugin, tower.model_type) == ("model", "spcore-llama", "llama")
    assert [name for name, _ in found.attention_modules(tower)] == [f"model.layers.{i}.self_attn" for i in range(2)]


def test_the_model_stays_parallel_through_accelerates_unwrapping_and_a_copy_made_unsplit(tokens):
    from accelerate.utils import extract_model_from_parallel

    model = spcore.parallelize(example_model("llama"))
    model._original_forward = model.forward  # as accelerate's mixed precision does
    model.forward = types.MethodType(torch.autocast("cpu")(model.forward.__func__), model)
    extract_model_from_parallel(model, keep_fp32_wrapper=False)
    with spcore.unsplit(model):
        twin = copy.deepcopy(model)
    assert all(parallel(tokens(), labels=tokens()).logits is None for parallel in (model, twin))
