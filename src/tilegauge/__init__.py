"""A profiler and autotuner for IREE. The names in `__init__.pyi` are the public API; the rest is private.

Each is imported on first use, so that importing the package loads neither NumPy nor IREE.
"""

import lazy_loader

from tilegauge.core.version import VERSION

__version__ = VERSION
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
