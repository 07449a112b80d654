"""Loads a `state_dict` of format version 1 whose graph held other constants than today's.

A graph that now follows a size computes in each call what it used to store, such as a grid of coordinates. Names
that collide end in the count of the buffers before them, so those after such a constant have changed too.
"""

import difflib
import re
from collections.abc import Collection
from typing import Any

from torch import Tensor

LEARNED = re.compile(r"_(weight|bias|scale|shift|ranges?|running_mean|running_var)$")


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def rename_version_1(state: dict[str, Any], prefix: str, buffers: dict[str, Tensor], literals: Collection[str]) -> None:
    """Changes nothing unless every buffer but the literals finds its value, and no layer is left over."""
    old = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    if old.keys() == buffers.keys() or not all(isinstance(value, Tensor) for value in old.values()):
        return
    old_names, new_names = list(old), list(buffers)
    kinds = [[(_stem(name), each.shape, each.dtype) for name, each in table.items()] for table in (old, buffers)]
    blocks = difflib.CollectionMatcher(None, *kinds, autojunk=False).get_matching_blocks()
    renamed = {old_names[a + i]: new_names[b + i] for a, b, count in blocks for i in range(count)}
    missing = buffers.keys() - renamed.values()
    if not missing <= set(literals) or any(LEARNED.search(_stem(name)) for name in old.keys() - renamed.keys()):
        return
    for name in old:
        del state[prefix + name]
    state.update({prefix + new: old[name] for name, new in renamed.items()})
    state.update({prefix + name: buffers[name] for name in missing})
