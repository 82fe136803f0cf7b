"""The portable kernel for attention to keys given by index."""

from typing import Any

sparse_kernel: Any = None
