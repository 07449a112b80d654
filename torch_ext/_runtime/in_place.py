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
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from torch_ext import _torch_compat as compat
from torch_ext._frontend import multiply_adds
from torch_ext._frontend.copying import ACCELERATOR, SLOT, is_lazy, user_hooks
from torch_ext._frontend.process import is_traced, our_turn
from torch_ext._frontend.progress import showing_progress
from torch_ext._fx.errors import NotCapturable, first_line
from torch_ext._fx.layouts import tensors_in
from torch_ext._passes.precision import Precision
from torch_ext._runtime.captures import MISSED, Captures, GraphRaised
from torch_ext._runtime.compile_statistics import CompileStatistics

MOST_CAPTURES = 12  # of one module. Sizes that vary, a batch of one and a cache that fills each take one or two
TRAINING = "it is in training mode"
LAZY = "its first call makes its parameters"


class _ThisThread(threading.local):
    runs_eagerly = False


_this_thread = _ThisThread()


@contextlib.contextmanager
def in_pytorch() -> Iterator[None]:
    """In this thread, models run as if they were not optimized."""
    _this_thread.runs_eagerly = True
    try:
        yield
    finally:
        _this_thread.runs_eagerly = False


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return type(value), value.dtype, value.dim(), value.device, value.layout, value.is_nested
    return value if type(value) in (bool, str) else type(value)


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
    """Dynamo could trace a hook, but one that keeps a list would need a new graph for each call."""
    for name, module in root.named_modules():
        subject = repr(name) if name else "it"
        if is_lazy(module):
            return LAZY
        holds_state = (module._parameters or module._buffers) and not isinstance(module, ParametrizationList)
        if module.training and (not name or holds_state or not module._modules):
            return f"{subject} is in training mode"
        if user_hooks(module) or module._backward_hooks or module._backward_pre_hooks:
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
        self._refused: dict[Any, str] = {}  # the outlines of calls that could not be captured, and why
        weakref.finalize(self, self.captures.close).atexit = False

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
            return self._in_python(cause, args, kwargs)
        if not self.name:
            self.statistics.follow_weights()
        try:
            result = self.captures.run(module, args, kwargs) if self.captures.count else MISSED
            return self._without_a_graph(module, args, kwargs) if result is MISSED else result
        except GraphRaised:
            pass
        return self._eagerly(module, args, kwargs)

    def _without_a_graph(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        outline = (torch.is_grad_enabled(), *map(_outline, args), *kwargs, *map(_outline, kwargs.values()))
        if cause := self._refused.get(outline) or _obstacle_in(module) or self._exhausted():
            return self._in_python(cause, args, kwargs)
        with our_turn():
            # Another thread may have made the graph while this one waited.
            if (result := self.captures.run(module, args, kwargs)) is not MISSED:
                return result
            if not (cause := self._refused.get(outline) or self._exhausted()):
                result, cause = self._capture_and_run(module, args, kwargs)
                if result is not MISSED:
                    return result
                self._refused[outline] = cause
        try:
            return self._in_python(cause, args, kwargs)
        except BaseException:  # the call itself is at fault
            self._refused.pop(outline, None)
            raise

    def _exhausted(self) -> str | None:
        if self.captures.count < MOST_CAPTURES:
            return None
        cause = f"it has been captured {MOST_CAPTURES} times, and no graph fits this call"
        self.statistics.warn_once(cause, f"{self.name or 'the model'} runs in Python")
        return cause

    def _capture_and_run(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, str]:
        """The result, or else MISSED and why."""
        known = len(self.statistics.graphs)
        for name, child in module.named_modules():
            if _is_borrowed(child):
                attach(child, f"{self.name}.{name}".strip("."), self.statistics)
        try:
            with showing_progress(self.name or type(module).__name__):
                result, cause = self.captures.capture_and_run(module, args, kwargs), "Dynamo skips it"
        except compat.TorchDynamoException as error:
            result, cause = MISSED, _cause_of(error)
        # Dynamo's garbage holds the inputs, and after a failure the caller's frames. A tensor with a history among
        # those would stop `swap_tensors` on a weight.
        has_history = any(each.grad_fn is not None for each in tensors_in((args, kwargs)))
        if has_history or (result is MISSED and torch.is_grad_enabled()):
            gc.collect()
        for graph in self.statistics.graphs[known:]:
            if graph.work.theirs and not graph.work.ours:
                (_, cause), _ = graph.work.costs.most_common(1)[0]
                self._fall_back(cause)
        return result, cause

    def _fall_back(self, cause: str) -> None:
        self.statistics.fallbacks[cause] += 1
        if cause not in (TRAINING, LAZY):
            self.statistics.warn_once(cause, f"{self.name or 'the model'} runs in PyTorch")

    def _eagerly(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """It raises, or handles the error, just as the model does."""
        self.statistics.fallbacks["an operator raised, and the call ran again in PyTorch"] += 1
        with in_pytorch():
            return module._call_impl(*args, **kwargs)

    def _in_python(self, cause: str, args: Any, kwargs: Any) -> Any:
        module = self.module()
        for key, child in list(module._modules.items()):
            if child is not None and ACCELERATOR not in vars(child):  # it may have replaced another
                adopt(child, f"{self.name}.{key}".lstrip("."), self.statistics)
        result = module._call_impl(*args, **kwargs)
        if count := multiply_adds.of_layer(module, args, result):
            self.statistics.eager_layers.add_layer(module, cause, count)
            self._fall_back(cause)
        elif not self.name and not any(ACCELERATOR in vars(child) for child in module.children()):
            self._fall_back(cause)
        elif cause != LAZY:
            self.statistics.in_python[self.name] = cause
        return result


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


def accelerate(model: nn.Module, precision: Precision) -> None:
    if _is_compiled_by_user(model):
        raise ValueError("optimize: the model has been compiled already. Use one of compile() and inplace=True.")
    own = _own_accelerator(model)
    if own is None or own.name or not isinstance(precision, str) or own.statistics.precision != precision:
        adopt(model, "", CompileStatistics(precision))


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
