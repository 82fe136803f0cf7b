"""By default each family is checked on a covering set of group sizes and strategies; `--full` checks every pair."""

import gc
import os
import zlib

import pytest
import torch

# The models are tiny, and ranks are forked from this process: more threads would only contend.
torch.set_num_threads(1)
# A rank's collector would walk all that it inherits, and so copy this process's memory page by page.
os.register_at_fork(after_in_child=gc.freeze)

# One decoder and one vision-language model get every pair in any run.
ALWAYS_IN_FULL = ("llama", "llava")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run whole matrices, and the tests marked `full`")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a case that the others cover between them; it runs only with --full")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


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
        if request.config.getoption("--full") or model in ALWAYS_IN_FULL:
            check_family(model, ranks=(2, 3))  # on a prime number of ranks, hybrid is one of the other two
            check_family(model, ranks=4, strategies=("ulysses", "ring", "hybrid"))
        else:
            check_family(model, ranks=3, strategies=strategies_on_two_and_three_ranks(model)[1:])
            check_family(model, ranks=4, strategies=["hybrid"])

    return check


@pytest.fixture
def group_sizes(request):
    """For a family's generation. Three ranks divide a cache unevenly, and the quick tests use two."""
    return (2, 3) if request.config.getoption("--full") else (3,)
