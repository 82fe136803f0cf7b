import pytest
import torch

# The models are tiny, and ranks are forked from this process: more threads would only contend.
torch.set_num_threads(1)


@pytest.fixture
def check_everywhere():
    """Checks a model, or a model type, with every strategy on 2, 3 and 4 ranks."""
    from spcore.testing import check_family

    def check(model):
        check_family(model, ranks=(2, 3))  # on a prime number of ranks, hybrid is one of the other two
        check_family(model, ranks=4, strategies=("ulysses", "ring", "hybrid"))

    return check
