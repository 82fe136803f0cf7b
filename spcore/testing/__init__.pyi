# The public names. `__init__.py` reads this file, and imports each name on first use.

from .comparison import Step as Step
from .comparison import assert_same_step as assert_same_step
from .comparison import run_step as run_step
from .examples import enlarge_weights as enlarge_weights
from .examples import example_batch as example_batch
from .examples import example_model as example_model
from .families import check_family as check_family
from .generation import check_generation as check_generation
from .kernels import check_kernel as check_kernel
from .launch import run_ranks as run_ranks
from .shrink import shrink_config as shrink_config
from .trial import passes_trial as passes_trial
