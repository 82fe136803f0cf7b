"""By default each family is checked on a covering set of group sizes and strategies; `--full` checks every pair."""

import atexit
import contextlib
import gc
import os
import sys
import zlib

import pytest

# Large tensors get huge pages, which saves most of their page faults. torch reads this once, so it comes first.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL reports each trainer that is made

import torch

# The models are tiny, and ranks are forked from this process: more threads would only contend.
torch.set_num_threads(1)
# A rank's collector would walk all that it inherits, and so copy this process's memory page by page.
os.register_at_fork(after_in_child=gc.freeze)
# There are more ranks than cores. By default, gloo's network thread preempts the thread that woke it, and then spins on
# a lock which that thread holds. Under the batch policy, which ranks inherit, a thread that wakes preempts no other.
if sys.platform == "linux":
    with contextlib.suppress(OSError):  # some sandboxes forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# This model type gets every pair in any run.
ALWAYS_IN_FULL = "llama"
# Each of these model types reaches spcore's code in the way that its value does. So it is checked under Ulysses and the
# ring, but only among the slow tests, and under hybrid only with `--full`.
SIBLINGS = {
    "clip_text_model": "clip",
    "clip_vision_model": "clip",
    "deepseek_v32": "glm_moe_dsa",
    "gemma": "llama",
    "gemma3_text": "gemma3",
    "idefics2": "idefics3",
    "internvl_vision": "internvl",
    "mixtral": "qwen3_moe",
    "phi3": "llama",
    "qwen2": "llama",
    "qwen2_vl": "qwen2_5_vl",
    "qwen3": "llama",
    "qwen3_vl_moe": "qwen3_vl",
    "siglip": "siglip2",
    "siglip_text_model": "siglip2",
    "siglip_vision_model": "siglip2",
    "siglip2_text_model": "siglip2",
    "siglip2_vision_model": "siglip2",
    "smolvlm": "idefics3",
    "vit": "clip",
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run whole matrices, and the tests marked `full`")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a case that the others cover between them; it runs only with --full")
    config.addinivalue_line("markers", "every_version: a slow test that `make test-oldest` and `test-newest` run too")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "check_on_two_ranks" in item.fixturenames and model_type_of(item) in SIBLINGS:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.every_version)
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def model_type_of(item):
    return item.callspec.params.get("model_type") if hasattr(item, "callspec") else None


def pytest_collection_finish():
    gc.freeze()  # the imports stay to the end, so no collection needs to walk them again
    atexit.register(gc.unfreeze)  # Triton reports what is not collected at exit as leaked


def strategies_on_two_and_three_ranks(model):
    """Half of the model types take Ulysses on two ranks and the ring on three, and the others the reverse."""
    model_type = model if isinstance(model, str) else model.config.model_type
    return ("ulysses", "ring") if zlib.crc32(model_type.encode()) % 2 else ("ring", "ulysses")


@pytest.fixture
def check_on_two_ranks():
    """Checks a model, or a model type, in every case under the strategy that `check_everywhere` leaves out."""
    from spcore.testing import check_family

    return lambda model: check_family(model, ranks=2, strategies=strategies_on_two_and_three_ranks(model)[:1])


@pytest.fixture
def check_everywhere(request):
    """With `check_on_two_ranks`, every case meets every strategy, and groups of 2, 3 and 4 ranks."""
    from spcore.testing import check_family

    def check(model):
        if request.config.getoption("--full") or model == ALWAYS_IN_FULL:
            check_family(model, ranks=(2, 3))  # on a prime number of ranks, hybrid is one of the other two
            check_family(model, ranks=4, strategies=("ulysses", "ring", "hybrid"))
        else:
            check_family(model, ranks=3, strategies=strategies_on_two_and_three_ranks(model)[1:])
            if model not in SIBLINGS:
                check_family(model, ranks=4, strategies=["hybrid"])

    return check


@pytest.fixture
def group_sizes(request):
    """For a family's generation. Three ranks divide a cache unevenly, and the quick tests use two."""
    return (2, 3) if request.config.getoption("--full") else (3,)
