"""Fast CPU inference for PyTorch.

`optimize(model, inplace=True)` makes a model faster, `quantize` calibrates one for int8, and `report` and `profile`
show what runs where. Importing the package registers its operators under `torch.ops.torch_ext`.
"""

from torch_ext import distributed, functional, nn
from torch_ext._legacy import pickles as _old_pickles
from torch_ext._library import native as _native
from torch_ext._optimize import optimize, restore
from torch_ext._profile import profile
from torch_ext._quantize import quantize
from torch_ext._report import report

__version__ = "0.2.0"
__all__ = [
    "clear_cache",
    "distributed",
    "functional",
    "nn",
    "optimize",
    "profile",
    "quantize",
    "report",
    "restore",
    "set_strict",
]
_old_pickles.install()


def set_strict(on: bool) -> None:
    """Turns strict mode on or off, for the whole process.

    Args:
        on: If true, only direct algorithms are used, so that neither batch size nor layout changes a bit of a float
            result. That is slower, most of all for 3x3 convolutions.

    Example:
        >>> torch_ext.set_strict(True)
    """
    _native.set_strict(bool(on))


def clear_cache() -> None:
    """Frees packed weights, plans and idle memory. Later calls make again what they need. The cache on disk stays.

    Example:
        >>> torch_ext.clear_cache()
    """
    _native.clear_cache()
