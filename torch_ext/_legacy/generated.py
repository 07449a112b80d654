"""The modules in pickles of format versions 1 and 2, which hold generated source in place of a graph."""

from typing import Any

from torch_ext._ir.format import check_version
from torch_ext._legacy.version_1 import renamed
from torch_ext._runtime.optimized import GeneratedModule, entries_under
from torch_ext._runtime.source import function_from


class _Version2Module(GeneratedModule):
    __jit_ignored_attributes__ = (*GeneratedModule.__jit_ignored_attributes__, "_blueprint", "_precisions", "_rebuild")  # type: ignore[assignment]
    _rebuild: tuple[object, ...]
    _literals = frozenset[str]()  # the buffers that the architecture alone decides
    _precisions: list[int] | None = None  # of a quantized module
    _version = 2

    def __reduce__(self) -> Any:
        return *self._rebuild, self.__dict__

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._precisions is not None and hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["precisions"] = list(self._precisions)

    def _load_own_state(self, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> None:
        entries = entries_under(prefix, state)
        if metadata.get("version", 1) > 2 or metadata.get("precisions", self._precisions) != self._precisions:
            raise RuntimeError(
                "torch_ext: this state_dict holds another graph than this old pickle does. Load it into a fresh "
                "result of optimize or quantize."
            )
        if metadata.get("version", 1) == 1 and (new := renamed(entries, self._buffers, self._literals)):  # type: ignore[arg-type]
            for name in entries:
                del state[prefix + name]
            state.update({prefix + name: value for name, value in new.items()})
        super()._load_own_state(state, prefix, metadata, *args, **kwargs)


class _Version1Module(_Version2Module):
    """Its source calls these two methods."""

    _version = 1

    def _can_interpret(self, *inputs: Any) -> bool:
        return True

    def _interpret(self, *inputs: Any) -> Any:
        return self._run(*inputs)


def _module(base: Any, rebuild: Any, methods: str, function: str, remembering: str | None = None) -> GeneratedModule:
    plain = function_from(function)
    eager = function_from(remembering) if remembering else lambda _, *values: plain(*values)
    return base.subclass(methods, function, eager, _rebuild=rebuild)().eval()


def version_1_module(*sources: str) -> GeneratedModule:
    return _module(_Version1Module, (version_1_module, sources), *sources)


def version_2_module(version: int, *sources: str) -> GeneratedModule:
    check_version(version, "pickle")
    return _module(_Version2Module, (version_2_module, (version, *sources)), *sources)
