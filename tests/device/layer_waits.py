"""In training, no layer may make the host wait: the host then runs ahead, and the device never idles."""

import contextlib
import copy
from collections import Counter

from simulated import DEVICE, count_waits

from spcore.testing import run_step
from spcore.testing.comparison import batch_on

# These happen on first use and never again: a kernel's trial, learning the ranks' nodes and kernel rates, and comparing
# the shapes of a scan whose heads are shared unevenly.
DONE_ONCE = {"passes_trial", "nodes", "_shared_rates", "failing_together"}


@contextlib.contextmanager
def layers_must_not_wait(stock, batch):
    """On a simulated rank, fails if a split layer or the backward pass waits inside.

    Allowed are the waits that `stock` has itself on `batch`, such as in routing to experts.
    """
    with count_waits() as stock_waits:
        run_step(copy.deepcopy(stock).to(DEVICE), batch_on(DEVICE, batch))
    allowed = {repr(wait) for wait in stock_waits}
    with count_waits() as waits:
        yield
    in_layers = (wait for wait in waits.elements() if wait.in_backward or "call_layer" in wait.callers)
    added = Counter(repr(wait) for wait in in_layers if not wait.callers & DONE_ONCE and repr(wait) not in allowed)
    assert not added, f"Layers wait for the device: {dict(added)}"
