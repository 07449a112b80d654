"""Reuses a capture for a call whose other arguments change no operator, such as a `prompt` of sentence-transformers.

Such a call has other constants, or other keys in a dictionary, its keyword arguments included. A copy is put right so
that the capture fits it. If the copy and the call have equal outlines, the capture serves the call too.
"""

import ast
import copy
import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_ext._frontend.dynamo_capture import Capture, literals_in
from torch_ext._frontend.guard_code import Guards
from torch_ext._frontend.guard_scope import scope_of, value_of
from torch_ext._frontend.guard_steps import joined, without
from torch_ext._frontend.outline import equal_outlines
from torch_ext._fx.layouts import tensors_anywhere_in

_CONSTANTS = (type(None), bool, int, float, str)
_HOLDER, _KEY = r"(?P<holder>L\['(?:kw)?args'\].*)", r"(?P<key>'\w+'|\d+)"
# What a guard may ask of a dictionary or a tuple.
_KEYS = re.compile(rf"(?:list|set)\({_HOLDER}\)")
_MEMBER = re.compile(rf"\({_KEY} in {_HOLDER}\)")
_ITEM = re.compile(rf"{_HOLDER}\[{_KEY}\]")
_TYPE = re.compile(rf"type\({_ITEM.pattern}\)")


class _Unread:
    """It stands for a value that the capture never looked at."""


class Reference(NamedTuple):
    """A call that a capture fits."""

    call: dict[str, Any]
    differences: set[str]  # the paths of the items in which it differs from the caller's
    invented: set[str]  # those of them that the caller's lacks


def _put_right(items: dict[Any, Any], found: re.Match[str], expected: Any) -> dict[Any, Any]:
    if found.re is _KEYS:
        keys = expected if type(expected) is list else [key for key in (*items, *expected) if key in expected]
        return {key: items.get(key, _Unread) for key in keys}
    value = items.get(key := ast.literal_eval(found["key"]), _Unread)
    if found.re is _MEMBER:
        return items | {key: value} if expected else {each: items[each] for each in items if each != key}
    if found.re is _TYPE:
        return items | {key: expected()} if value is _Unread and expected in _CONSTANTS else items
    are_constants = type(expected) in _CONSTANTS and (value is _Unread or type(value) in _CONSTANTS)
    return items | {key: expected} if are_constants and repr(value) != repr(expected) else items


def _items_of(holder: Any) -> dict[Any, Any]:
    return holder if type(holder) is dict else dict(enumerate(holder))


def _copy_with(arguments: Any, holders: list[tuple[Any, dict[Any, Any]]]) -> Any:
    """Each holder gets the items beside it. Outer holders come before inner ones."""
    copies: dict[int, Any] = {id(each): each for each in tensors_anywhere_in(arguments)}
    for holder, items in reversed(holders):
        made = {key: copy.deepcopy(value, copies) for key, value in items.items()}
        copies[id(holder)] = made if type(holder) is dict else tuple(made.values())
    return copy.deepcopy(arguments, copies)


def reference_for(guards: Guards, call: dict[str, Any]) -> Reference | None:
    """None if more than keys and constants keep the guards from holding."""
    scope, holders, wanted = scope_of(call, {}), dict[str, Any](), dict[str, dict[Any, Any]]()
    try:
        for code, expected in guards.expectations():
            found = next(filter(None, (each.fullmatch(code) for each in (_KEYS, _MEMBER, _ITEM, _TYPE))), None)
            if found and type(holder := value_of(path := found["holder"], scope)) in (dict, tuple):
                holders[path], wanted[path] = holder, _put_right(wanted.get(path, _items_of(holder)), found, expected)
        given = {path: _items_of(holder) for path, holder in holders.items()}
        differences = {
            f"{path}[{key!r}]"
            for path in given
            for key in {*given[path], *wanted[path]}
            if key not in given[path] or key not in wanted[path] or given[path][key] is not wanted[path][key]
        }
        invented = {f"{path}[{key!r}]" for path in given for key in wanted[path].keys() - given[path].keys()}
        if not differences and all(list(given[path]) == list(wanted[path]) for path in given):
            return None
        args, kwargs = _copy_with((call["args"], call["kwargs"]), [(holders[path], wanted[path]) for path in given])
    except Exception:  # the call has another structure, or cannot be copied
        return None
    reference = call | {"args": args, "kwargs": kwargs}
    return Reference(reference, differences, invented) if guards.check(reference) is None else None


def widened(
    found: Capture, reference: Reference, call: dict[str, Any], in_pytorch: Callable[..., Any]
) -> Capture | None:
    """The capture, with guards for calls like this one."""
    # The graph may take a number from such an item as an input, where an outline has a constant.
    if any(path.endswith(f"[{key!r}]") for path in reference.invented for key in found.bytecode.co_consts):
        return None
    if found.literals is None or (outlines := equal_outlines(call, reference.call, in_pytorch)) is None:
        return None
    new, old = outlines
    global_names = old.global_names | new.global_names | found.global_names
    if any(global_names[name] is not value for each in outlines for name, value in each.global_names.items()):
        return None
    return dataclasses.replace(
        found,
        steps=joined(new.steps, *(without(each, reference.differences) for each in (old.steps, found.steps))),
        global_names=global_names,
        literals=found.literals | literals_in(new.codes),
        codes=found.codes | new.codes,
        constant_calls=found.constant_calls + new.constant_calls,
    )
