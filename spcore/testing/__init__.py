"""The conformance kit: checks a family against the stock model, and a kernel against dense attention.

Names are imported on first use, so that checking a kernel does not import transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spcore.testing.comparison import Step as Step
    from spcore.testing.comparison import assert_same_step as assert_same_step
    from spcore.testing.comparison import run_step as run_step
    from spcore.testing.examples import enlarge_weights as enlarge_weights
    from spcore.testing.examples import example_batch as example_batch
    from spcore.testing.examples import example_model as example_model
    from spcore.testing.families import check_family as check_family
    from spcore.testing.generation import check_generation as check_generation
    from spcore.testing.kernels import check_kernel as check_kernel
    from spcore.testing.launch import run_ranks as run_ranks
    from spcore.testing.shrink import shrink_config as shrink_config
    from spcore.testing.trial import passes_trial as passes_trial

_HOMES = {
    "run_ranks": "testing.launch",
    "Step": "testing.comparison",
    "assert_same_step": "testing.comparison",
    "run_step": "testing.comparison",
    "enlarge_weights": "testing.examples",
    "shrink_config": "testing.shrink",
    "example_batch": "testing.examples",
    "example_model": "testing.examples",
    "check_family": "testing.families",
    "check_generation": "testing.generation",
    "check_kernel": "testing.kernels",
    "passes_trial": "testing.trial",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'spcore.testing' has no attribute {name!r}")
    return getattr(import_module(f"spcore.{_HOMES[name]}"), name)
