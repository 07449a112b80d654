"""Turns generated source into functions."""

import hashlib
import linecache
import math
import re
import weakref
from collections import Counter
from typing import Any

import torch

_users: Counter[str] = Counter()


def without_overloads(source: str) -> str:
    """TorchScript picks each overload itself, from the types of the arguments."""
    return re.sub(r"(torch\.ops\.\w+\.\w+)\.\w+\(", r"\1(", source)


def functions_from(source: str, **names: Any) -> dict[str, Any]:
    # TorchScript and tracebacks read the source through linecache.
    filename = f"<torch_ext {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    _users[filename] += 1
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    given = {"torch": torch, "math": math, "List": list, "Tensor": torch.Tensor, "__name__": __name__, **names}
    exec(compile(source, filename, "exec"), namespace := dict(given))
    weakref.finalize(namespace["forward"], _forget, filename).atexit = False
    return {name: value for name, value in namespace.items() if name not in (*given, "__builtins__")}


def _forget(filename: str) -> None:
    _users[filename] -= 1
    if _users[filename] <= 0:
        del _users[filename]
        linecache.cache.pop(filename, None)


def function_from(source: str, **names: Any) -> Any:
    return functions_from(source, **names)["forward"]
