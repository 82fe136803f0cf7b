"""A step waits for the device a fixed number of times. `check_families.py` holds every family's layers to none."""

import copy

import pytest
import simulated
import torch
from covering import COVERING
from layer_waits import layers_must_not_wait
from simulated import DEVICE

import spcore
from spcore.attention.engine import Engine
from spcore.host import catalog
from spcore.testing import example_batch, example_model, run_step
from spcore.testing.comparison import batch_on


def test_the_covering_set_has_every_plugin():
    covered = {catalog.PLUGINS.get(model_type, catalog.FALLBACK) for model_type in COVERING}
    assert covered == {*catalog.PLUGINS.values(), catalog.FALLBACK}


def test_more_layers_bring_no_more_waits():
    """This also covers what runs between layers, where each pass reads its mask once."""
    models = [example_model("llama", num_hidden_layers=layers) for layers in (2, 4)]
    packed = {**example_batch(models[0], 30), "position_ids": (torch.arange(30) % 13).expand(2, -1)}

    def waits_of_a_step(stock):
        model, batch = spcore.parallelize(stock.to(DEVICE)), batch_on(DEVICE, packed)
        run_step(model, batch)  # the guard and the trials run once
        with simulated.count_waits() as waits:
            run_step(model, batch)
        return waits.total()

    for shallow, deep in simulated.run_ranks(lambda: list(map(waits_of_a_step, models)), 2, kernels="cuda"):
        assert shallow == deep


def test_a_layer_that_waits_is_found(monkeypatch):
    attend, stock = Engine.attend, example_model("llama")
    batch = example_batch(stock)

    def waiting(engine, q, *args, **kwargs):
        q.sum().item()
        q.register_hook(lambda gradient: gradient.cpu().to(DEVICE, non_blocking=True))
        return attend(engine, q, *args, **kwargs)

    def on_rank():
        with layers_must_not_wait(stock, batch):
            run_step(spcore.parallelize(copy.deepcopy(stock).to(DEVICE)), batch_on(DEVICE, batch))

    monkeypatch.setattr(Engine, "attend", waiting)
    with pytest.raises(AssertionError, match=r"_local_scalar_dense': 2, .* download': 2"):
        simulated.run_ranks(on_rank, 1)


def test_a_scan_with_uneven_heads_waits_only_in_the_first_step():
    stock = example_model("mamba2", num_heads=3, head_dim=32, n_groups=1)

    def on_rank():
        model, batch = spcore.parallelize(stock.to(DEVICE), strategy="ulysses"), batch_on(DEVICE, example_batch(stock))
        waited = []
        for _ in range(2):
            with simulated.count_waits() as waits:
                run_step(model, batch)
            waited.append(any("call_layer" in wait.callers for wait in waits))
        return waited

    assert simulated.run_ranks(on_rank, 2) == [[True, False]] * 2
