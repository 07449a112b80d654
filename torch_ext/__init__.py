"""Fast CPU inference operators for PyTorch. Importing this registers them under `torch.ops.torch_ext`."""

from torch_ext import distributed, functional, nn
from torch_ext._legacy import pickles as _old_pickles
from torch_ext._library import native as _native
from torch_ext._optimize import optimize, restore
from torch_ext._profile import profile
from torch_ext._quantize import quantize
from torch_ext._report import report

__version__ = "0.1.0"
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
    """Uses direct algorithms only, so that neither batch size nor layout changes a bit of a float result."""
    _native.set_strict(bool(on))


def clear_cache() -> None:
    """Frees packed weights, plans and idle memory."""
    _native.clear_cache()
