"""A fixed sample of drawn cases, and planted faults that the runner must find. `run.py` runs any number of cases."""

import time

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("peft")

from case_runner import PASSING, run_cases
from drawn_cases import DECODERS, FIXED_SIZE_VLMS, GRID_VLMS, VISION_TOWERS, Case, Shape, Use, draw_case

SAMPLE = range(1199, 1215)  # a stretch of seeds that draws most kinds of model and ways of use
PLAIN = Case(0, "llama", 2, options={"strategy": "ring"})


def assert_all_pass(cases):
    verdicts = list(run_cases(cases))
    assert len(verdicts) == len(cases)
    failures = [str(verdict) for verdict in verdicts if verdict.kind not in PASSING]
    assert not failures, "\n\n".join(failures)


@pytest.mark.slow
def test_the_sample_equals_stock():
    """Repeat a case with `python tests/differential/run.py --seed N`."""
    assert_all_pass([draw_case(seed) for seed in SAMPLE])


@pytest.mark.slow
def test_one_image_of_an_odd_size_with_a_frozen_tower():
    shape, use = Shape(length=5, grids=(((1, 11, 11),),)), Use(frozen="vision tower", checkpointing="non-reentrant")
    assert_all_pass([Case(0, "qwen2_5_vl", 8, shape, use)])


def test_a_seed_always_gives_the_same_case():
    cases = [draw_case(seed) for seed in range(1000)]
    assert cases == [draw_case(seed) for seed in range(1000)]
    assert all("\n" not in str(case) for case in cases)
    assert {case.ranks for case in cases} == set(range(2, 9))
    assert {case.family for case in cases} >= {*DECODERS, *VISION_TOWERS, *FIXED_SIZE_VLMS, *GRID_VLMS}


def sum_on_one_rank_in_a_layer(setup):
    if dist.get_rank() == 1:
        setup.all_layers()[1].register_forward_hook(lambda *args: dist.all_reduce(torch.zeros(7)))


def sum_on_one_rank_at_the_end(setup):
    step = setup.step

    def step_and_sum(batch):
        result = step(batch)
        if dist.get_rank() == 1:
            dist.all_reduce(torch.zeros(7), async_op=True)
        return result

    setup.step = step_and_sum


def receive_on_both_ranks(setup):
    dist.recv(torch.zeros(7), 1 - dist.get_rank())


@pytest.mark.parametrize("plant", [sum_on_one_rank_in_a_layer, sum_on_one_rank_at_the_end, receive_on_both_ranks])
def test_a_difference_in_order_is_found_without_waiting(plant):
    start = time.monotonic()
    (verdict,) = run_cases([PLAIN], seconds=300, plant=plant)
    assert verdict.kind == "out of order" and "float32[7]" in verdict.detail, verdict
    assert time.monotonic() - start < 60


def test_a_slightly_wrong_gradient_on_one_rank_is_found():
    def plant(setup):
        step = setup.step

        def wrong_step(batch):
            result = step(batch)
            if dist.get_rank() == 1:
                result.gradients["model.norm.weight"] *= 1.0002
            return result

        setup.step = wrong_step

    (verdict,) = run_cases([PLAIN], plant=plant)
    assert verdict.kind == "wrong" and "grad model.norm.weight" in verdict.detail, verdict
    assert "1 of 2 ranks" in verdict.detail


def test_a_rank_that_stops_meets_the_time_limit():
    (verdict,) = run_cases([PLAIN], seconds=1, plant=lambda setup: time.sleep(600 * dist.get_rank()))
    assert verdict.kind == "hung"


def test_the_run_goes_on_after_a_refusal():
    cases = [Case(1, "llama", 2, options={"ulysses_size": 3}), PLAIN]
    assert [verdict.kind for verdict in run_cases(cases)] == ["refused", "exact"]
