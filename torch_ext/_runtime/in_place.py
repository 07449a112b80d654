"""`optimize(model, inplace=True)`. Pickles name `attach` and `Ledger`: keep them loadable.

Each module that holds layers gets an Accelerator in the slot that `Module.compile` uses. The outermost one that is
called has Dynamo make one graph of its module. Where that fails, the module's own Python runs, and so calls the
accelerators of its children, as a method such as `forward_features` does. No graph is ever broken and resumed.
"""

import contextlib
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import TorchDynamoException
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn.modules import module as all_modules

from torch_ext._capture import work
from torch_ext._capture.copying import ACCELERATOR, user_hooks
from torch_ext._capture.dynamo import arithmetic_bounded, described, drop_guards, trace
from torch_ext._capture.errors import NotCapturable, TooMuchArithmetic, first_line
from torch_ext._capture.process import compile_lock, quietly
from torch_ext._capture.progress import showing_progress
from torch_ext._passes import report
from torch_ext._passes.join import joined
from torch_ext._passes.precision import Precision
from torch_ext._runtime.compiled import CompiledGraph, OtherKindOfWeight
from torch_ext._runtime.gradient import BothForms, Recomputed, why_not_repeatable
from torch_ext._runtime.ledger import GraphRecord, Ledger

MOST_CAPTURES = 12  # of one module. Sizes that vary, a batch of one and a cache that fills each take one or two
DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "allow_rnn": True,
    "capture_scalar_outputs": True,
    "record_runtime_overhead": False,
    "specialize_float": True,
    "suppress_errors": False,
    "recompile_limit": 2 * MOST_CAPTURES,
}
SLOT = "_compiled_call_impl"
TRAINING = "it is in training mode"
MISSED = object()
_serials = itertools.count()


def _entry(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Its real code runs only where no graph of Dynamo's fits the call."""
    return module(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else MISSED


def _fresh_entry() -> Callable[..., Any]:
    """Dynamo keeps graphs with the code and its globals, and what it has learnt of sizes under the code's name."""
    code = _entry.__code__.replace(co_name=f"entry_{next(_serials)}")
    return types.FunctionType(code, dict(globals()))


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return type(value), value.dtype, value.dim(), value.device
    return value if type(value) in (bool, str) else type(value)


def _is_layer(module: nn.Module) -> bool:
    matrices = any(weight is not None and weight.dim() > 1 for weight in module._parameters.values())
    return (matrices and not isinstance(module, nn.Embedding)) or "parametrizations" in module._modules


def _obstacle_in_process() -> str | None:
    if torch.is_autocast_enabled("cpu"):
        return "it runs under autocast"
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "it runs under a function transform"
    if torch._C._len_torch_dispatch_stack():
        return "it runs under a dispatch mode"
    return "there are hooks on all modules" if all_modules._has_any_global_hook() else None


def _obstacle_in(root: nn.Module) -> str | None:
    """Dynamo could trace a hook, but one that keeps a list would need a new graph for each call."""
    for name, module in root.named_modules():
        subject = repr(name) if name else "it"
        if module.training and (not name or module._parameters or module._buffers or not module._modules):
            return f"{subject} is in training mode"
        if user_hooks(module) or module._backward_hooks or module._backward_pre_hooks:
            return f"{subject} has hooks"
    return None


def _cause_of(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", error)
    return str(inner) if isinstance(inner, NotCapturable) else f"Dynamo cannot trace it ({first_line(inner)})"


class Accelerator:
    def __init__(self, module: nn.Module, name: str, ledger: Ledger) -> None:
        self.module: Any = weakref.ref(module)
        self.name, self.ledger = name, ledger
        self._entry = _fresh_entry()
        self._captures = 0
        self._dynamic: bool | None = None  # None frees the sizes that have been seen to vary
        self._refused: dict[Any, str] = {}  # the outlines of calls that could not be captured, and why

    def __reduce__(self) -> Any:
        module = self.module()
        return (type(None), ()) if module is None else (attach, (module, self.name, self.ledger))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_fx_symbolic_tracing():
            return module._call_impl(*args, **kwargs)
        if cause := TRAINING if module.training else _obstacle_in_process():
            return self._in_python(cause, args, kwargs)
        if self._captures:
            before = set_eval_frame(False)  # type: ignore[arg-type]  # runs a graph whose guards hold, and makes none
            try:
                result = self._entry(module, args, kwargs)
            except OtherKindOfWeight:  # before the graph has had any effect
                self._entry, result = _fresh_entry(), MISSED
            finally:
                set_eval_frame(before)
            if result is not MISSED:
                return result
        outline = (*map(_outline, args), *kwargs, *map(_outline, kwargs.values()))
        if cause := self._refused.get(outline) or _obstacle_in(module):
            return self._in_python(cause, args, kwargs)
        if self._captures >= MOST_CAPTURES:
            cause = f"it has been captured {MOST_CAPTURES} times, and no graph fits this call"
            self.ledger.warn_once(cause, f"{self.name or 'the model'} runs in Python")
            return self._in_python(cause, args, kwargs)
        try:
            result, cause = self._capture_and_run(module, args, kwargs), "Dynamo skips it"
        except TorchDynamoException as error:
            result, cause = MISSED, _cause_of(error)
        if result is MISSED:
            result = self._in_python(cause, args, kwargs)  # it raises if the call itself is at fault
            self._refused[outline] = cause
        return result

    def _capture_and_run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        known = len(self.ledger.graphs)
        with (
            compile_lock,
            showing_progress(self.name or type(module).__name__),
            quietly(),
            torch._dynamo.config.patch(DYNAMO_SETTINGS),
            torch._dynamo.error_on_graph_break(True),
        ):
            try:
                with arithmetic_bounded():
                    result = torch.compile(self._entry, backend=self._compile, dynamic=self._dynamic)(
                        module, args, kwargs
                    )
            except TooMuchArithmetic:
                self._dynamic = False
                result = torch.compile(self._entry, backend=self._compile, dynamic=False)(module, args, kwargs)
        self._captures += 1
        for graph in self.ledger.graphs[known:]:
            if graph.work.theirs and not graph.work.ours:
                (_, cause), _ = graph.work.costs.most_common(1)[0]
                self._fall_back(cause)
        return result

    def _compile(self, graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        traced = trace(graph, examples, self.name)
        compiled, obstacle = CompiledGraph(graph, traced, self.ledger.precision), why_not_repeatable(traced.graph)
        rewritten = joined(compiled.build(examples))
        record = GraphRecord(report.describe(self.name, rewritten, described(graph)), report.work_of(rewritten))
        self.ledger.graphs.append(record)
        results: Any = fx.map_arg(graph.graph.output_node().args[0], lambda node: node.meta.get("example_value"))
        forms = BothForms(compiled, graph.forward, [getattr(each, "requires_grad", False) for each in results])
        needs_gradient = (torch.is_grad_enabled() or traced.final_grad_mode is not None) and any(forms.differentiable)
        if needs_gradient and not torch.is_grad_enabled():
            raise NotCapturable("it turns gradients on")
        if needs_gradient and (obstacle or traced.final_grad_mode is False):
            raise NotCapturable(f"gradients are on, and {obstacle or 'it turns them off'}")

        if not torch.is_grad_enabled():
            compiled.take_over_guards(examples)
        implied = (
            "_hooks_with_kwargs",
            *(() if torch.is_grad_enabled() else ("_backward_hooks", "_backward_pre_hooks")),
        )
        drop_guards(lambda guard: guard.name.endswith(implied))

        def run(*values: Any) -> Any:
            record.calls += 1
            return Recomputed.apply(forms, *values) if needs_gradient else compiled(*values)

        return run

    def _fall_back(self, cause: str) -> None:
        self.ledger.fallbacks[cause] += 1
        if cause != TRAINING:
            self.ledger.warn_once(cause, f"{self.name or 'the model'} runs in PyTorch")

    def _in_python(self, cause: str, args: Any, kwargs: Any) -> Any:
        module = self.module()
        for key, child in module._modules.items():
            if child is not None and ACCELERATOR not in vars(child):  # it may have replaced another
                adopt(child, f"{self.name}.{key}".lstrip("."), self.ledger)
        result = module._call_impl(*args, **kwargs)
        if count := work.layer_multiply_adds(module, args, result):
            self.ledger.eager_layers.add_layer(module, cause, count)
            self._fall_back(cause)
        elif not self.name and not any(ACCELERATOR in vars(child) for child in module.children()):
            self._fall_back(cause)
        else:
            self.ledger.in_python[self.name] = cause
        return result


def attach(module: nn.Module, name: str, ledger: Ledger) -> Accelerator:
    """A module leaves SLOT out of its copies and pickles, so a second attribute carries the accelerator into those."""
    accelerator = vars(module)[SLOT] = vars(module)[ACCELERATOR] = Accelerator(module, name, ledger)
    ledger.modules.add(module)
    return accelerator


def _is_compiled_by_user(module: nn.Module) -> bool:
    return isinstance(module, OptimizedModule) or not isinstance(vars(module).get(SLOT), Accelerator | None)


def adopt(module: nn.Module, name: str, ledger: Ledger) -> bool:
    """True if the module holds a layer. One that its user has compiled is left alone."""
    if isinstance(module, torch.jit.ScriptModule) or _is_compiled_by_user(module):
        return False
    below = [adopt(child, f"{name}.{key}".lstrip("."), ledger) for key, child in module.named_children()]
    holds_layers = any(below) or _is_layer(module)
    if holds_layers or not name:
        attach(module, name, ledger)
    return holds_layers


def accelerate(model: nn.Module, precision: Precision) -> None:
    if _is_compiled_by_user(model):
        raise ValueError("optimize: the model has been compiled already. Use one of compile() and inplace=True.")
    own = vars(model).get(ACCELERATOR)
    if own is None or own.name or not isinstance(precision, str) or own.ledger.precision != precision:
        adopt(model, "", Ledger(precision))


@contextlib.contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    before = vars(model).get(ACCELERATOR)
    try:
        yield
    except BaseException:
        if vars(model).get(ACCELERATOR) is not before:
            release(model)
            if before is not None:
                adopt(model, before.name, before.ledger)
        raise


def release(model: nn.Module) -> None:
    own = vars(model).get(ACCELERATOR)
    strays = list(own.ledger.modules) if own is not None and not own.name else []
    for module in (*model.modules(), *strays):
        accelerator = vars(module).pop(ACCELERATOR, None)
        if accelerator is not None and vars(module).get(SLOT) is accelerator:
            del vars(module)[SLOT]
