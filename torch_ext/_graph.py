"""The names under which pickles of format version 1 know our classes. Nothing else may import this."""

import sys
from typing import Any

from torch_ext._runtime import interface, modules


class _Version1Module(modules.OptimizedModule):
    """Its generated source calls these two methods."""

    def _can_interpret(self, *inputs: Any) -> bool:
        return True

    def _interpret(self, *inputs: Any) -> Any:
        return self._run(*inputs)

    def __reduce__(self) -> Any:
        return module_from_source, self._sources, self.__dict__


def module_from_source(source: str, program: str) -> modules.OptimizedModule:
    return _Version1Module.from_source(source, program)


OptimizedPart, StructuredModule = modules.OptimizedPart, modules.StructuredModule
sys.modules[f"{__name__}.modules"] = sys.modules[__name__]
sys.modules[f"{__name__}.interface"] = interface
