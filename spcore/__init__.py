"""Sequence parallelism for unmodified Hugging Face models, in one call.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that a plugin can declare itself, and
be listed, without importing torch.
"""

import lazy_loader

from spcore._version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("testing")  # `spcore.testing` works without an import of its own, but `import *` leaves it out
