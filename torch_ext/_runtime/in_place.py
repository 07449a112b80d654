"""`optimize(model, inplace=True)`. Pickles name `attach` and `CompileStatistics`: keep them loadable.

Each module that holds layers gets an Accelerator in the slot that `Module.compile` uses. The outermost one that is
called has Dynamo make one graph of its module. Where that fails, the module's own Python runs, and so calls the
accelerators of its children, as a method such as `forward_features` does. No graph is ever broken and resumed.
"""

import contextlib
import gc
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from torch_ext import _torch_compat as compat
from torch_ext._frontend.copying import ACCELERATOR, SLOT, is_lazy
from torch_ext._frontend.process import is_traced, our_turn
from torch_ext._frontend.progress import showing_progress
from torch_ext._fx.errors import FallbackError, NotCapturable, first_line
from torch_ext._fx.layouts import tensors_in
from torch_ext._library import native
from torch_ext._passes.precision import Precision
from torch_ext._runtime import hooks, python_work
from torch_ext._runtime.captures import MISSED, Captures, GraphRaised
from torch_ext._runtime.compile_statistics import CompileStatistics

MOST_CAPTURES = 12  # of one module, and as many again while its submodules have hooks
TRAINING = "it is in training mode"
RAISED = "an operator raised, and the call ran again in PyTorch"
LAZY = "its first call makes its parameters"


class _ThisThread(threading.local):
    runs_eagerly = False
    is_in_python = False  # inside a module whose own Python runs
    logs = False  # the operators that it runs


_this_thread = _ThisThread()


@contextlib.contextmanager
def in_pytorch() -> Iterator[None]:
    """In this thread, models run as if they were not optimized."""
    _this_thread.runs_eagerly = True
    try:
        yield
    finally:
        _this_thread.runs_eagerly = False


def _call_in_pytorch(module: nn.Module, args: Any, kwargs: Any, with_hooks: bool) -> Any:
    with in_pytorch():
        return (module._call_impl if with_hooks else module.forward)(*args, **kwargs)


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return type(value), value.dtype, value.dim(), value.device, value.layout, value.is_nested
    return value if type(value) in (bool, str) else type(value)


def _outline_of(call: dict[str, Any], hooks_below: Sequence[Any] = ()) -> Any:
    args, kwargs = call["args"], call["kwargs"]
    given = *map(_outline, args), *kwargs, *map(_outline, kwargs.values())
    return torch.is_grad_enabled(), *hooks_below, *given


def _is_layer(module: nn.Module) -> bool:
    weights = [weight for weight in module._parameters.values() if weight is not None]
    matrices = is_lazy(module) or any(weight.dim() > 1 for weight in weights)
    return (matrices and not isinstance(module, nn.Embedding)) or "parametrizations" in module._modules


def _obstacle_in_process() -> str | None:
    if torch.is_autocast_enabled("cpu"):
        return "it runs under autocast"
    if compat.is_transformed():
        return "it runs under a function transform"
    if compat.dispatch_modes():
        return "it runs under a dispatch mode"
    return "there are hooks on all modules" if compat.has_global_hooks() else None


def _obstacle_in(root: nn.Module) -> str | None:
    for name, module in root.named_modules():
        subject = repr(name) if name else "it"
        if is_lazy(module):
            return LAZY
        holds_state = (module._parameters or module._buffers) and not isinstance(module, ParametrizationList)
        if module.training and (not name or holds_state or not module._modules):
            return f"{subject} is in training mode"
        if module._backward_hooks or module._backward_pre_hooks:
            return f"{subject} has hooks"
    return None


def _cause_of(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", error)
    return str(inner) if isinstance(inner, NotCapturable) else f"Dynamo cannot trace it ({first_line(inner)})"


class Accelerator:
    def __init__(self, module: nn.Module, name: str, statistics: CompileStatistics) -> None:
        self.module: Any = weakref.ref(module)
        self.name, self.statistics = name, statistics
        self.captures = Captures(name, statistics)
        self._attempts = Counter[bool]()  # to capture, by whether there were hooks below
        self._refused: dict[Any, str] = {}  # the outlines of calls that could not be captured, and why

    def __reduce__(self) -> Any:
        module = self.module()
        return (type(None), ()) if module is None else (attach, (module, self.name, self.statistics))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.module()._call_impl(*args, **kwargs)
        # The slot is not told who calls it, and a shallow copy of the module may hold it too.
        caller = sys._getframe(1)
        module = caller.f_locals["self"] if caller.f_code.co_name == "_wrapped_call_impl" else self.module()
        if module is not self.module():
            return attach(module, self.name, self.statistics.for_a_copy())(*args, **kwargs)
        if is_traced() or _this_thread.runs_eagerly:
            return module._call_impl(*args, **kwargs)
        if cause := TRAINING if module.training else _obstacle_in_process():
            return self._in_python(cause, module._call_impl, args, kwargs)
        if not self.name:
            self.statistics.follow_weights()
        if (module._forward_hooks or module._forward_pre_hooks) and hooks.can_run_apart(module):
            return hooks.around(partial(self._run, module, False), module)(*args, **kwargs)
        return self._run(module, True, *args, **kwargs)

    def _run(self, module: nn.Module, with_hooks: bool, /, *args: Any, **kwargs: Any) -> Any:
        call = {"module": module, "args": args, "kwargs": kwargs, "with_hooks": with_hooks}
        logs = _this_thread.logs and native.set_logging(False)
        try:
            if (result := self.captures.run(call)) is MISSED:
                result, cause = self._without_a_graph(call)
        except GraphRaised:
            result, cause = MISSED, RAISED
        finally:
            if logs:
                native.set_logging(True)
        if result is not MISSED:
            return result
        if cause == RAISED:  # it raises, or handles the error, just as the model does
            result = _call_in_pytorch(module, args, kwargs, with_hooks)
            self._fall_back(cause, warns=False)
            return result
        try:
            return self._in_python(cause, module._call_impl if with_hooks else module.forward, args, kwargs)
        except FallbackError:
            raise
        except BaseException:  # the call itself is at fault
            for hooks_below in ([], hooks.below(module)):
                self._refused.pop(_outline_of(call, hooks_below), None)
            raise

    def _without_a_graph(self, call: dict[str, Any]) -> tuple[Any, str]:
        """The result, or else MISSED and why."""
        if cause := self._refused.get(_outline_of(call)):  # hooks would not help, and a search for them is slow
            return MISSED, cause
        outline = _outline_of(call, hooks.below(call["module"]))
        if cause := self._refused.get(outline) or _obstacle_in(call["module"]) or self._exhausted(call):
            return MISSED, cause
        with our_turn():
            # Another thread may have made the graph while this one waited.
            if (result := self.captures.run(call)) is not MISSED:
                return result, ""
            if self.captures.add_renamed(call, _call_in_pytorch):
                return self.captures.run(call), "its graph does not fit it"
            if not (cause := self._refused.get(outline) or self._exhausted(call)):
                result, cause = self._capture_and_run(call)
                if result is MISSED:
                    self._refused[outline] = cause
        return result, cause

    def _exhausted(self, call: dict[str, Any]) -> str | None:
        if self._attempts[bool(hooks.below(call["module"]))] < MOST_CAPTURES:
            return None
        guard = self.captures.why_none_fits(call)
        cause = f"it has been captured {MOST_CAPTURES} times, and no graph fits this call"
        self.statistics.note_fallback(f"{cause} (a guard on {guard} fails)" if guard else cause)
        if self.statistics.fallback == "warn":
            self.statistics.warn_once(cause, f"{self.name or 'the model'} runs in Python")
        return cause

    def _capture_and_run(self, call: dict[str, Any]) -> tuple[Any, str]:
        module = call["module"]
        for name, child in module.named_modules():
            if _is_borrowed(child):
                attach(child, f"{self.name}.{name}".strip("."), self.statistics)
        cause, hooked, is_new = "", hooks.below(module), True
        try:
            with showing_progress(self.name or type(module).__name__):
                is_new = self.captures.add(call, _call_in_pytorch)
        except (compat.TorchDynamoException, NotCapturable) as error:
            cause = f"{hooked[0][0]!r} has hooks, and {_cause_of(error)}" if hooked else _cause_of(error)
        self._attempts[bool(hooked)] += is_new
        # Dynamo's garbage holds the inputs, and after a failure the caller's frames. A tensor with a history among
        # those would stop `swap_tensors` on a weight, as would a weak reference from a trace that it began anew.
        has_history = any(each.grad_fn is not None for each in tensors_in((call["args"], call["kwargs"])))
        if has_history or (cause and torch.is_grad_enabled()) or any(map(weakref.getweakrefcount, module.parameters())):
            gc.collect()
        try:
            return (MISSED, cause) if cause else (self.captures.run(call), "its graph does not fit it")
        except NotCapturable as error:  # by a pass
            self.captures.drop_latest()
            return MISSED, str(error)

    def _fall_back(self, cause: str, warns: bool = True) -> None:
        if self.statistics.fallback == "error" and cause != LAZY:
            raise FallbackError(self.name, cause)
        self.statistics.note_fallback(cause)
        if warns and cause not in (TRAINING, LAZY):
            self.statistics.warn_once(cause, f"{self.name or 'the model'} runs in PyTorch")

    def _in_python(self, cause: str, function: Any, args: Any, kwargs: Any) -> Any:
        module, statistics = self.module(), self.statistics
        for key, child in list(module._modules.items()):
            if child is not None and ACCELERATOR not in vars(child):  # it may have replaced another
                adopt(child, f"{self.name}.{key}".lstrip("."), statistics)
        holds_layers = any(child is not None and ACCELERATOR in vars(child) for child in module._modules.values())
        is_layer = isinstance(module, nn.Linear | compat.ConvNd) or not holds_layers
        with self._counting(cause):
            result = function(*args, **kwargs)
            if is_layer:
                self._fall_back(cause)
            elif cause != LAZY:
                statistics.in_python[self.name] = cause
        return result

    @contextlib.contextmanager
    def _counting(self, cause: str) -> Iterator[None]:
        """The log takes time, so only calls 1, 2, 4, 8 and so on keep one. Each stands for those since the last."""
        if _this_thread.is_in_python:
            yield
            return
        statistics = self.statistics
        calls = statistics.python_calls = statistics.python_calls + 1
        is_strict = statistics.fallback == "error" and cause != LAZY
        _this_thread.is_in_python, _this_thread.logs = True, is_strict or calls.bit_count() == 1
        try:
            with python_work.logging(_this_thread.logs):
                yield
        finally:
            _this_thread.is_in_python = _this_thread.logs = False
            work = python_work.logged_work(self.name, cause)
        statistics.python_work.add(work, 1 if is_strict else max(1, calls // 2))
        if is_strict:
            work.refuse_layers()


def attach(module: nn.Module, name: str, statistics: CompileStatistics) -> Accelerator:
    """A module leaves SLOT out of its copies and pickles, so a second attribute carries the accelerator into those."""
    accelerator = vars(module)[SLOT] = vars(module)[ACCELERATOR] = Accelerator(module, name, statistics)
    statistics.add_module(module, name)
    return accelerator


def _is_borrowed(module: nn.Module) -> bool:
    """True for a shallow copy, which holds the accelerator of the module that it was made from."""
    accelerator = vars(module).get(ACCELERATOR)
    return accelerator is not None and accelerator.module() is not module


def _own_accelerator(module: nn.Module) -> Accelerator | None:
    return None if _is_borrowed(module) else vars(module).get(ACCELERATOR)


def _is_compiled_by_user(module: nn.Module) -> bool:
    return isinstance(module, compat.CompiledModule) or not isinstance(vars(module).get(SLOT), Accelerator | None)


def adopt(module: nn.Module, name: str, statistics: CompileStatistics) -> bool:
    """True if the module holds a layer. One that its user has compiled is left alone."""
    if isinstance(module, torch.jit.ScriptModule) or _is_compiled_by_user(module):
        return False
    below = [adopt(child, f"{name}.{key}".lstrip("."), statistics) for key, child in module.named_children()]
    holds_layers = any(below) or _is_layer(module)
    if holds_layers or not name:
        attach(module, name, statistics)
    return holds_layers


def accelerate(model: nn.Module, precision: Precision, fallback: str = "warn") -> None:
    if _is_compiled_by_user(model):
        raise ValueError("optimize: the model has been compiled already. Use one of compile() and inplace=True.")
    own = _own_accelerator(model)
    if own is None or own.name or not isinstance(precision, str) or own.statistics.precision != precision:
        adopt(model, "", CompileStatistics(precision, fallback))
    else:
        own.statistics.fallback = fallback


@contextlib.contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    before = vars(model).get(ACCELERATOR)
    try:
        yield
    except BaseException:
        if vars(model).get(ACCELERATOR) is not before:
            release(model)
            if before is not None:
                adopt(model, before.name, before.statistics)
        raise


def release(model: nn.Module) -> None:
    own = _own_accelerator(model)
    strays = list(own.statistics.modules) if own is not None and not own.name else []
    for module in (*model.modules(), *strays):
        if (accelerator := vars(module).pop(ACCELERATOR, None)) is None:
            continue
        if vars(module).get(SLOT) is accelerator:
            del vars(module)[SLOT]
        if accelerator.module() is module:
            accelerator.captures.release()
