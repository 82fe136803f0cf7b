"""Training and generation on the device are the stock model's. On the simulated one, no training layer waits."""

import contextlib
import copy

import pytest
import torch
from covering import AUDIO, COVERING, DECODERS, LEARNED_BIAS, OTHER_DECODERS, VISION, tiny_model
from device_under_test import BACKENDS, DEVICE, IS_SIMULATED, IS_SMALL, cases, launcher
from layer_waits import layers_must_not_wait

import spcore
from spcore.testing import example_batch, families, generation, run_step
from spcore.testing.comparison import batch_on

# Where the backends differ by more than one kernel for another: in sizes of heads, in sparse ops, in a patch.
SPECIAL = ("mistral", "deepseek_v3", "glm_moe_dsa", "qwen2_5_vl")


def covering_cases(model_types):
    return cases(
        [name for name in model_types if name in SPECIAL], [name for name in model_types if name not in SPECIAL]
    )


def check_family(model_type, kernels, monkeypatch, **options):
    """`spcore.testing.check_family` on the device."""
    stock = tiny_model(model_type)

    def run_watched_ranks(function, ranks, *args, device):
        def watched():
            with layers_must_not_wait(stock, example_batch(stock)):
                function(*args)

        launcher(kernels)(watched, ranks)

    if IS_SIMULATED:
        monkeypatch.setattr(families, "run_ranks", run_watched_ranks)
    families.check_family(stock, device=DEVICE, **options)


def check_training(model_type, backend, monkeypatch, cases_if_small):
    if IS_SMALL:
        turn = COVERING.index(model_type) + BACKENDS.index(backend)
        extent = {"ranks": 2, "cases": cases_if_small, "strategies": ["ulysses" if turn % 2 else "ring"]}
    else:
        extent = {"ranks": 4, "strategies": ("ulysses", "ring", "hybrid")}
    check_family(model_type, backend, monkeypatch, **extent)


@pytest.mark.parametrize(("model_type", "backend"), covering_cases(DECODERS))
def test_decoder(model_type, backend, monkeypatch):
    check_training(model_type, backend, monkeypatch, cases_if_small=("padded", "packed", "checkpointed"))


@pytest.mark.parametrize(("model_type", "backend"), covering_cases(VISION))
def test_vision(model_type, backend, monkeypatch):
    check_training(model_type, backend, monkeypatch, cases_if_small=("plain",))


@pytest.mark.parametrize(("model_type", "backend"), covering_cases(AUDIO))
def test_audio(model_type, backend, monkeypatch):
    check_training(model_type, backend, monkeypatch, cases_if_small=("plain",))


@pytest.mark.parametrize(("model_type", "backend"), covering_cases(LEARNED_BIAS))
def test_learned_bias(model_type, backend, monkeypatch):
    check_training(model_type, backend, monkeypatch, cases_if_small=("plain",))


@pytest.mark.skipif(not IS_SIMULATED, reason="on a GPU, test_decoder reaches the Triton kernels")
def test_decoder_in_the_triton_interpreter(monkeypatch):
    pytest.importorskip("triton")
    check_family("glm_moe_dsa", "triton", monkeypatch, ranks=2, strategies=["auto"], cases=["packed"], backend="cuda")


def half_precision_errors(stock, batch, exact, backend):
    """How far the gradients in bfloat16 are from `exact`: the stock model's, and each strategy's."""

    def error(model):
        return float((flat_gradients(model, batch_on(DEVICE, batch)) - exact).norm())

    stock = copy.deepcopy(stock).to(DEVICE, torch.bfloat16)
    split = (spcore.parallelize(copy.deepcopy(stock), strategy=name, backend=backend) for name in ("ulysses", "ring"))
    with layers_must_not_wait(stock, batch) if IS_SIMULATED else contextlib.nullcontext():
        return error(stock), [error(model) for model in split]


def flat_gradients(model, batch):
    return torch.cat([gradient.flatten().cpu().double() for gradient in run_step(model, batch).gradients.values()])


@pytest.mark.parametrize(("model_type", "backend"), cases(["qwen2"]))
def test_decoder_in_half_precision(model_type, backend):
    """The fastest ops take no float32."""
    stock = tiny_model(model_type).bfloat16().double()
    batch = example_batch(stock, 70 if IS_SMALL else 300)
    exact = flat_gradients(stock, batch)
    for stock_error, errors in launcher(backend)(half_precision_errors, 2, stock, batch, exact, backend):
        assert max(errors) <= 2 * stock_error


@pytest.mark.parametrize(
    ("model_type", "backend"), cases(["mistral"], ["gpt_oss", "mpt", "qwen3_next", "glm_moe_dsa", "qwen2_5_vl"])
)
def test_generation(model_type, backend, monkeypatch):
    monkeypatch.setattr(generation, "run_ranks", launcher(backend))
    extent = {"ranks": 2, "new_tokens": 3} if IS_SMALL else {"ranks": 3}
    generation.check_generation(tiny_model(model_type), device=DEVICE, **extent)


@pytest.mark.full
@pytest.mark.parametrize("model_type", OTHER_DECODERS)
def test_every_other_type(model_type, monkeypatch):
    """With `--full`: each decoder that a plugin names and the covering set leaves out."""
    backend = BACKENDS[0]
    stock = tiny_model(model_type)
    check_family(model_type, backend, monkeypatch, ranks=2, strategies=["ring"], cases=["plain", "padded"])
    check_family(model_type, backend, monkeypatch, ranks=3, strategies=["ulysses"], cases=["packed", "checkpointed"])
    monkeypatch.setattr(generation, "run_ranks", launcher(backend))
    generation.check_generation(stock, device=DEVICE, ranks=2, new_tokens=3)
