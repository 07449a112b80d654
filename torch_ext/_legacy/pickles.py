"""The names under which pickles of format versions 1 and 2 know our classes."""

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from types import ModuleType
from typing import Any

_SUBMODULES = {
    "OptimizedPart": "_runtime.submodules:OptimizedSubmodule",
    "StructuredModule": "_runtime.optimized:StructuredModule",
    "_scriptable_copy": "_runtime.submodules:_scriptable_copy",
}
_VERSION_1 = _SUBMODULES | {"module_from_source": "_legacy.generated:version_1_module"}
_INTERFACE = {name: f"_frontend.interface:{name}" for name in ("Interface", "Slot")}
_MODULES: dict[str, dict[str, str]] = {
    "_graph": _VERSION_1,
    "_graph.modules": _VERSION_1,
    "_graph.interface": _INTERFACE,
    "_int8": {},
    "_int8.ranges": {"Quantization": "_quantization.observers:QParams", "Summary": "_legacy.recipes:Version2Summary"},
    "_int8.recipe": {"Recipe": "_legacy.recipes:Version2Recipe"},
    "_int8.trained": {name: f"_quantization.trained:{name}" for name in ("FixedQuantizer", "observed")},
    "_runtime.interface": _INTERFACE,
    "_runtime.ledger": {"Ledger": "_runtime.compile_statistics:CompileStatistics"},
    "_runtime.modules": _SUBMODULES | {"module_from_source": "_legacy.generated:version_2_module"},
}


def _successor(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    module, attribute = names[name].split(":")
    return getattr(importlib.import_module(f"torch_ext.{module}"), attribute)


class _OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Nothing is imported until a pickle asks for it."""

    def find_spec(self, name: str, *_: Any) -> Any:  # type: ignore[override]
        is_old = name.startswith("torch_ext.") and name.removeprefix("torch_ext.") in _MODULES
        return importlib.util.spec_from_loader(name, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(
            _successor, _MODULES[module.__name__.removeprefix("torch_ext.")]
        )


def install() -> None:
    sys.meta_path.insert(0, _OldModules())
