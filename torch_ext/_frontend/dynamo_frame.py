"""The Python that Dynamo has just traced: where its graph would behave otherwise, and the guards that it lacks."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, fx, nn

from torch_ext import _torch_compat as compat
from torch_ext._frontend import bytecode
from torch_ext._fx import nodes
from torch_ext._fx.errors import Mistraced

guards, sources = compat.dynamo_guards, compat.dynamo_sources
LACKS_CALL = (
    partial(guards.GuardBuilder.DICT_NOT_CONTAINS, key="__call__")
    if hasattr(guards.GuardBuilder, "DICT_NOT_CONTAINS")
    else partial(guards.GuardBuilder.DICT_CONTAINS, key="__call__", invert=True)  # type: ignore[call-arg]  # older torch
)


def _was_made_in(node: fx.Node, code: CodeType) -> bool:
    frame = rf'File "{re.escape(code.co_filename)}", line \d+, in {re.escape(code.co_name)}\n'
    return re.search(frame, node.meta.get("stack_trace") or "") is not None


def _is_as_before(variable: Any, effects: Any) -> bool:
    """True if each attribute that was set has ended as the constant that it was."""
    changes = effects.store_attr_mutations.get(variable)
    return bool(changes) and all(
        issubclass(type(new), compat.ConstantVariable)  # isinstance would make a lazy one add a guard
        and new.as_python_constant() is getattr(getattr(variable, "value", None), name, effects)
        for name, new in changes.items()
    )


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


class TracedFrame:
    """Make one while Dynamo compiles."""

    def __init__(self) -> None:
        self._output: Any = compat.InstructionTranslator.current_tx().output
        self._guards = self._output.tracing_context.guards_context.dynamo_guards.inner
        self.codes: set[CodeType] = set(self._output.tracing_context.traced_code)
        tracked = self._output.side_effects.id_to_variable.values()
        self.objects = {each.source: vars(each)["value"] for each in tracked if each.source and "value" in vars(each)}
        self.draws_in_python = bool(self._output.random_calls)
        self._has_a_generator = any(type(each) is compat.RandomVariable for each in tracked)

    def drop_guards(self, is_needless: Callable[[Any], bool]) -> None:
        """After a network has run, each guard costs a few misses of the caches."""
        for guard in list(filter(is_needless, self._guards)):
            self._guards.discard(guard)

    def drop_guards_of_unread_tables(self) -> None:
        """Dynamo checks that a module's `_parameters` is a dict, even where it reads nothing in it."""
        read = {guard.name.rpartition("[")[0] for guard in self._guards}
        self.drop_guards(
            lambda guard: (
                guard.name.endswith("._parameters")
                and guard.name not in read
                and guard.create_fn_name() == "TYPE_MATCH"
            )
        )

    def guard_types_alone(self, weights: set[Any]) -> None:
        self.drop_guards(lambda guard: guard.originating_source in weights and guard.create_fn_name() == "TENSOR_MATCH")
        for source in weights:
            self._guards.add(source.make_guard(guards.GuardBuilder.TYPE_MATCH))

    def guard_methods(self) -> None:
        """Dynamo checks an object's class, and takes it for granted that the class keeps its methods."""
        seen, guarded = {*nn.Module.__mro__}, {guard.originating_source for guard in self._guards}
        for source, value in self.objects.items():
            for position, kind in enumerate(type(value).__mro__ if source in guarded else ()):
                if kind in seen:
                    continue
                seen.add(kind)
                owner = sources.GetItemSource(sources.AttrSource(sources.TypeSource(source), "__mro__"), position)
                members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
                for name, member in members.items():
                    if member is not vars(nn.Module).get(name) and self._is_traced(member):
                        method: Any = sources.AttrSource(owner, name)
                        method = sources.AttrSource(method, "__func__") if type(member) is classmethod else method
                        self._guards.add(method.make_guard(guards.GuardBuilder.ID_MATCH))
                if issubclass(kind, nn.Module) and "__call__" not in vars(kind):
                    self._guards.add(sources.TypeDictSource(owner).make_guard(LACKS_CALL))

    def _is_traced(self, member: Any) -> bool:
        function = {staticmethod: "__func__", classmethod: "__func__", property: "fget"}.get(type(member))
        function = getattr(member, function) if function else member
        return type(function) is FunctionType and function.__code__ in self.codes

    def check_errors_are_not_caught(self, graph: fx.Graph) -> None:
        """A graph has no handler."""
        for code in filter(bytecode.catches_operator_errors, self.codes):
            for node in graph.nodes:
                if nodes.may_refuse_values(_name_of(node)) and _was_made_in(node, code):
                    raise Mistraced(f"{code.co_name} catches what {_name_of(node)} may raise")

    def changes_state(self) -> bool:
        """Of the module, or a global."""
        effects = self._output.side_effects
        existing = (x for x in effects.id_to_variable.values() if "Existing" in type(x.mutation_type).__name__)
        tracked = (each for each in existing if each.source and effects.is_modified(each))
        lasting = (each for each in tracked if re.search(r"L\['module'\]|G\[", compat.path_of(each.source)))
        return not all(_is_as_before(each, effects) for each in lasting)

    def check_generators(self, graph: fx.Graph) -> None:
        """Dynamo draws from a `random.Random` once, as it traces. For NumPy it draws from PyTorch's generator."""
        if self._has_a_generator or any("Random" in code.co_names for code in self.codes):
            raise Mistraced("it draws random numbers from a generator of Python's")
        for node in graph.nodes:
            if getattr(getattr(node.target, "f", None), "__module__", "") == compat.NUMPY_RANDOM:
                raise Mistraced("it draws random numbers from NumPy")

    def check_cached_functions(self, graph: fx.Graph) -> None:
        """Dynamo runs them in each call, as if they had no `lru_cache`."""
        for function in self._cached_functions():
            made = [node for node in graph.nodes if node.op != "placeholder" and _was_made_in(node, function.__code__)]
            if self.draws_in_python or not _depends_on_arguments_alone(function) or not all(map(_is_pure, made)):
                raise Mistraced(f"{function.__name__} has a cache, and may give another result when it runs again")

    def _cached_functions(self) -> set[FunctionType]:
        frame = self._output.root_tx
        scope = {**compat.guard_scope(), "L": frame.f_locals, "G": frame.f_globals}
        paths = {guard.name.partition(".__wrapped__")[0] for guard in self._guards if ".__wrapped__" in guard.name}
        wrappers = [eval(path, scope) for path in paths]
        functions = {inspect.unwrap(each) for each in wrappers if hasattr(each, "cache_info")}
        return {each for each in functions if each.__module__.partition(".")[0] != "torch"}


def _depends_on_arguments_alone(function: FunctionType) -> bool:
    """The attributes of an argument such as `self` can change while the cache's key stays."""
    code, read = function.__code__, inspect.getclosurevars(function)
    values = [*read.nonlocals.values(), *read.globals.values()]
    is_method = code.co_varnames[:1] in (("self",), ("cls",))
    return not is_method and all(isinstance(each, ModuleType | type) or _is_function(each) for each in values)


def _is_function(value: Any) -> bool:
    return inspect.isfunction(value) or hasattr(value, "cache_info") or inspect.ismodule(getattr(value, "__self__", 0))


def _is_pure(node: fx.Node) -> bool:
    """It draws nothing, reads no tensor from outside, and nothing writes to its result."""
    value = node.meta.get("example_value")
    is_random = re.search("rand|normal|uniform|bernoulli|multinomial|poisson|dropout|exponential", _name_of(node))
    is_foreign = getattr(node.target, "namespace", "aten") != "aten"
    given = [each.meta.get("example_value") for each in node.all_input_nodes if each.op == "placeholder"]
    is_written = isinstance(value, Tensor) and compat.version_of(value) > 0
    return not (is_random or is_foreign or is_written or any(isinstance(each, Tensor) for each in given))
