"""No layer makes the host wait in training, so the host runs ahead and the device never idles."""

import copy
from collections import Counter
from itertools import cycle

import pytest
import simulated
import torch
from covering import DECODERS, VISION, tiny_model
from simulated import DEVICE

import spcore
from spcore import catalog
from spcore.attention.engine import Engine
from spcore.testing import example_batch
from spcore.testing.comparison import batch_on
from spcore.testing.families import enable_checkpointing


def test_the_covering_set_has_every_plugin():
    covered = {catalog.PLUGINS.get(model_type, catalog.FALLBACK) for model_type in (*DECODERS, *VISION)}
    assert covered == {*catalog.PLUGINS.values(), catalog.FALLBACK}


def batches(model):
    """The first is a warm-up: it runs the trials and the guard. The others have new lengths, and so need new plans."""
    first, second = example_batch(model, 33), example_batch(model, 38)
    if "pixel_values" in first:
        return [first, second]
    tokens = second["input_ids"]
    positions = torch.cat([torch.arange(length) for length in (21, 3, 14)]).expand_as(tokens)
    padding = (torch.arange(38) < torch.tensor([[38], [9]])).long()
    return [first, {**second, "position_ids": positions}, {**second, "attention_mask": padding}]


def waits_after_warm_up(model, batches):
    enable_checkpointing(model)
    warm_up, *others = [batch_on(DEVICE, batch) for batch in batches]
    model(**warm_up, use_cache=False).loss.backward()
    with simulated.count_waits() as waits:
        for batch in others:
            model(**batch, use_cache=False).loss.backward()
    return waits


def added_waits(stock, batches, strategy):
    """The waits of split layers, but for those that the stock model has itself, such as in routing to experts."""
    waits = waits_after_warm_up(spcore.parallelize(copy.deepcopy(stock), strategy=strategy), batches)
    in_layers = [wait for wait in waits.elements() if wait.in_backward or "_run_layer" in wait.callers]
    if not in_layers:
        return Counter()
    own = {(wait.file, wait.line) for wait in waits_after_warm_up(copy.deepcopy(stock), batches)}
    return Counter(repr(wait) for wait in in_layers if (wait.file, wait.line) not in own)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "model_types"),
    [("cuda", (*DECODERS, *VISION)), ("npu", ("mistral", "gemma2", "glm_moe_dsa", "qwen2_5_vl"))],
    ids=["cuda", "npu"],
)
def test_no_layer_waits(kernels, model_types):
    models = {model_type: tiny_model(model_type) for model_type in model_types}
    models |= {f"{model_type} in bfloat16": tiny_model(model_type).bfloat16() for model_type in ("llama", "mistral")}

    def on_rank():
        found = {
            name: added_waits(model.to(DEVICE), batches(model), strategy)
            for (name, model), strategy in zip(models.items(), cycle(["ring", "ulysses"]))
        }
        return {case: waits for case, waits in found.items() if waits}

    assert simulated.run_ranks(on_rank, 2, kernels=kernels) == [{}, {}]


def test_a_layer_that_waits_is_found(monkeypatch):
    attend, model = Engine.attend, tiny_model("llama")

    def waiting(engine, q, *args, **kwargs):
        q.sum().item()
        return attend(engine, q, *args, **kwargs)

    monkeypatch.setattr(Engine, "attend", waiting)
    (waits,) = simulated.run_ranks(lambda: added_waits(model.to(DEVICE), batches(model)[:2], "ring"), 1)
    assert waits.total() == 2 * model.config.num_hidden_layers  # forward, and again in recomputing
