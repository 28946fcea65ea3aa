"""Target signatures from rough labels, and open-set maps, for data larger than memory.

The public names are listed in ``__init__.pyi``, and load on first use: every worker imports this file,
and the command should answer at once.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
