"""A simulated accelerator: a device type of its own, whose memory is the host's and whose kernels are the CPU's.

It refuses what CUDA refuses (mixed devices, `.numpy()`, a host tensor in a collective), fills fresh memory with NaN,
and has its own generator and autograd threads. A device cannot be unloaded, and changes what `torch.accelerator` and
accelerate find. So importing this package loads nothing: the device exists only inside the ranks of `run_ranks`.
"""

from simulated.backend import BACKEND, calls
from simulated.device import DEVICE
from simulated.ranks import introduce_to_accelerate, run_ranks
from simulated.waits import count_waits

__all__ = ["BACKEND", "DEVICE", "calls", "count_waits", "introduce_to_accelerate", "run_ranks"]
