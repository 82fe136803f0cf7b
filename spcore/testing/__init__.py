"""The conformance kit: checks a family against the stock model, and a kernel against dense attention.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that checking a kernel does not import
transformers.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
