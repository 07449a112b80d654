"""Keeps a capture to its own thread.

PyTorch's tracers set flags, replace functions and rewind random generators for the whole process. Captures therefore
take turns, and each of those changes is made to apply to the capturing thread alone.
"""

import builtins
import contextlib
import logging
import math
import os
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torch_ext import _torch_compat as compat

compile_lock = compat.compile_lock  # `torch.compile` takes its turn by it too
export_internals, user_defined = compat.export_internals, compat.dynamo_user_defined
LONGEST_WAIT_TO_FORK = 30  # seconds; the capture may itself be waiting for the thread that forks


class _ThisThread(threading.local):
    captures = False
    is_quiet = False
    locked_to_fork = False


_this_thread = _ThisThread()
_is_capturing = threading.Event()


def is_traced() -> bool:
    """True if a tracer runs this thread's code. Older releases of FX have one flag for all threads."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return compat.is_fx_tracing() and (_this_thread.captures or not _is_capturing.is_set())


def _before_fork() -> None:
    """A child would keep the tracer's half-done state for good."""
    _this_thread.locked_to_fork = compile_lock.acquire(timeout=LONGEST_WAIT_TO_FORK)


def _after_fork(is_child: bool) -> None:
    if _this_thread.locked_to_fork:
        compile_lock.release()
    elif is_child:
        compile_lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)


@contextlib.contextmanager
def for_inference() -> Iterator[None]:
    """These three belong to the thread."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def _by_thread(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (ours if _this_thread.captures else theirs)(*args, **kwargs)


def replaced_here(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """Not every release of torch has every name."""
    if not hasattr(owner, name):
        return contextlib.nullcontext()
    return mock.patch.object(owner, name, _by_thread(replacement, getattr(owner, name)))


class _TrueHere:
    """A flag that only the capturing thread finds set."""

    def __bool__(self) -> bool:
        return _this_thread.captures


# The code of these two stands in for that of PyTorch's, and so reads the globals of `torch.compiler`.
def _is_compiling() -> bool:
    if torch.jit.is_scripting():
        return False
    else:
        return bool(_is_compiling_flag)  # type: ignore[name-defined]  # noqa: F821


def _is_exporting() -> bool:
    return bool(_is_exporting_flag)  # type: ignore[name-defined]  # noqa: F821


@contextlib.contextmanager
def _export_flags() -> Iterator[None]:
    """Callers must get a real bool, and many have imported the functions themselves, so their code is replaced."""
    with contextlib.ExitStack() as stack:
        for theirs, ours in [
            (torch.compiler.is_compiling, _is_compiling),
            (torch.compiler.is_exporting, _is_exporting),
        ]:
            stack.callback(setattr, theirs, "__code__", theirs.__code__)
            theirs.__code__ = ours.__code__
        with mock.patch.multiple(torch.compiler, _is_compiling_flag=_TrueHere(), _is_exporting_flag=_TrueHere()):
            yield


def _patch_method(patcher: Any, owner: type, name: str, method: Any, *args: Any, **kwargs: Any) -> None:
    """FX replaces `__call__` and `__getattr__` of every module."""
    _PATCH_METHOD(patcher, owner, name, _by_thread(method, getattr(owner, name)), *args, **kwargs)


@contextlib.contextmanager
def _export_builtins() -> Iterator[None]:
    places = [(builtins, "max"), (builtins, "min"), (math, "pow")]
    with _EXPORT_BUILTINS():
        replacements = [getattr(*place) for place in places]
    with contextlib.ExitStack() as stack:
        for place, replacement in zip(places, replacements, strict=True):
            stack.enter_context(replaced_here(*place, replacement))
        yield


def _draw_an_example(*args: Any) -> Any:
    """Dynamo calls a function of `random` to see what type it gives."""
    state = random.getstate()
    try:
        return _CALL_RANDOM(*args)
    finally:
        _SET_RANDOM_STATE(state)


_PATCH_METHOD, _EXPORT_BUILTINS = compat.Patcher.patch_method, export_internals._override_builtin_ops
_CALL_RANDOM, _SET_RANDOM_STATE = user_defined.call_random_fn, random.setstate


@contextlib.contextmanager
def our_turn() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not _this_thread.captures:
            stack.enter_context(compile_lock)
            stack.callback(setattr, _this_thread, "captures", False)
            _this_thread.captures = True
            stack.callback(_is_capturing.clear)
            _is_capturing.set()
            patches: list[Any] = [
                (compat.Patcher, "patch_method", _patch_method),
                (export_internals, "_override_builtin_ops", _export_builtins),
                (export_internals, "_ignore_backend_decomps", contextlib.nullcontext),  # oneDNN stays on
            ]
            if hasattr(torch.compiler, "_is_compiling_flag"):  # later releases keep one for each thread
                patches.append((torch.compiler, "_compile_session_context", contextlib.nullcontext))
                patches.append((export_internals, "_compiling_state_context", _export_flags))
            for patch in patches:
                stack.enter_context(replaced_here(*patch))
        yield


@contextlib.contextmanager
def generators_not_rewound() -> Iterator[None]:
    """Dynamo puts them back as they were before it compiled, so other threads would draw their numbers again."""
    with (
        replaced_here(torch.random, "set_rng_state", lambda _: None),
        replaced_here(random, "setstate", lambda _: None),
        replaced_here(user_defined, "call_random_fn", _draw_an_example),
    ):
        yield


class _QuietThread:
    """It stands for the pattern of a warnings filter, and is a logging filter."""

    def match(self, _: str) -> bool:
        return _this_thread.is_quiet

    def filter(self, _: logging.LogRecord) -> bool:
        return not _this_thread.is_quiet


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A failed trace logs pages of partial graph. The report gives its reason instead."""
    with contextlib.ExitStack() as stack:
        if not _this_thread.is_quiet:
            stack.callback(setattr, _this_thread, "is_quiet", False)
            _this_thread.is_quiet, quiet = True, _QuietThread()
            rule: Any = ("ignore", quiet, Warning, None, 0)
            filters: Any = warnings.filters
            filters.insert(0, rule)
            stack.callback(_discard, rule, filters)
            names = [name for name in list(logging.root.manager.loggerDict) if name.partition(".")[0] == "torch"]
            loggers = [logging.root, *map(logging.getLogger, names)]
            for each in {*loggers[1:], *(handler for logger in loggers for handler in logger.handlers)}:
                each.addFilter(quiet)
                stack.callback(each.removeFilter, quiet)
        yield


def _discard(rule: Any, filters: Any) -> None:
    lists: Any = filters, warnings.filters  # `catch_warnings` in another thread may have made a copy
    for each in lists:
        with contextlib.suppress(ValueError):
            each.remove(rule)
