"""Restates Dynamo's guards as a walk over the model and its arguments, in plain data that another process can follow.

The variable `v0` holds a root, such as `L['args']`, `v1` something that is reached from it, and so on.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from torch_ext import _torch_compat as compat
from torch_ext._frontend.guard_scope import scope_of, value_of
from torch_ext._fx.errors import NotCapturable


class Step(NamedTuple):
    """`go` assigns the expression to the depth's variable, and `do` runs a statement. `is` and `equals` hold an
    expression to what it was. So does `once`, but only when the capture is loaded.
    """

    depth: int
    kind: Literal["go", "do", "is", "equals", "true", "once"]
    code: str


TYPE, IDENTITY = ("is", "type({})"), ("is", "{}")
VALUE, LENGTH, KEYS, KEY_ORDER = (("equals", code) for code in ("{}", "len({})", "set({})", "list({})"))
CHECKS: dict[str, list[Any]] = {
    "TYPE_MATCH": [TYPE],
    **{f"{name}_MATCH": [IDENTITY] for name in ("ID", "FUNCTION", "CLASS", "MODULE", "BUILTIN", "BOOL", "NONE")},
    **{f"{name}_MATCH": [TYPE, VALUE] for name in ("EQUALS", "CONSTANT", "CONSTANT_SUBCLASS")},
    "NN_MODULE": [IDENTITY, ("is", "{}.training")],
    **{key: [("true", "{} is not None")] for key in ["NOT_NONE_MATCH", "WEAKREF_ALIVE"]},
    "HASATTR": [("is", "hasattr({}, {attr!r})")],
    "NOT_PRESENT_IN_GENERIC_DICT": [("true", "{attr!r} not in {}.__dict__")],
    **{key: [("is", "({key!r} in {})")] for key in ["DICT_CONTAINS", "DICT_NOT_CONTAINS"]},
    **{key: [("is", "({key!r} in {})")] for key in ["SET_CONTAINS", "SET_NOT_CONTAINS"]},
    "SEQUENCE_LENGTH": [TYPE, LENGTH],
    "EMPTY_NN_MODULE_HOOKS_DICT": [LENGTH],
    "DICT_KEYS_MATCH": [KEYS],
    **{name: [KEY_ORDER] for name in ("MAPPING_KEYS_CHECK", "ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH")},
    "NATIVE_METHOD_MATCH": [VALUE],
    "DICT_VERSION": [("equals", "dict({})")],
    "TUPLE_ITERATOR_LEN": [TYPE, ("equals", "___tuple_iterator_len({})")],
    "RANGE_ITERATOR_MATCH": [TYPE, ("equals", "___normalize_range_iter({})")],
}
# `process_state` covers these, or no capture runs where they would fail.
OF_THE_PROCESS = (
    *("GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "FSDP_TRAINING_STATE", "GLOBAL_STATE", "TORCH_FUNCTION_STATE"),
    *("DEFAULT_DEVICE", "DUAL_LEVEL", "FUNCTORCH_STACK_MATCH", "AUTOGRAD_SAVED_TENSORS_HOOKS"),
    *("FX_ANNOTATION", "NO_TANGENT_MATCH", "FAKE_TENSOR_MATCH"),
)
_VARIABLE = re.compile(r"(?<![\w.'])(v|geometry_)\d+\b")


def _is_fixed(size: Any) -> bool:
    """The conditions on sizes leave these out, also where the trace began with a symbol and then fixed it."""
    return type(size) is int or size.node.maybe_as_int() is not None


@dataclass
class _Place:
    """A value that guards read, or that lies on the way to one."""

    access: str  # from its parent, which `{}` stands for
    checks: dict[Any, None] = field(default_factory=dict)
    children: list["_Place"] = field(default_factory=list)


class _Tree:
    def __init__(self, output: Any, caches: Collection[str], weights: Collection[Any]) -> None:
        self.output, self.caches, self.weights, self.roots = output, caches, weights, list[_Place]()
        self.scope = scope_of(output.local_scope, output.global_scope)
        self.places: dict[str, _Place] = {}
        self.values: dict[str, Any] = {}
        self.inputs: list[Tensor] = []  # no two of which may be one object
        self.aliases: list[str] = []

    def place_of(self, source: Any) -> tuple[_Place, Any]:
        if (path := compat.path_of(source)) not in self.places:
            base = getattr(source, "base", None)
            if base is not None and (stem := compat.path_of(base)) == path:
                return self.place_of(base)
            if base is None or stem not in path:
                self.roots.append(place := _Place(path))
                self.values[path] = value_of(path, self.scope)
            else:
                parent, holder = self.place_of(base)
                parent.children.append(place := _Place(path.replace(stem, "{}", 1)))
                self.values[path] = value_of(place.access.replace("{}", "v0", 1), self.scope, v0=holder)
            self.places[path] = place
        return self.places[path], self.values[path]

    def add(self, guard: Any) -> None:
        kind, options = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
        source = guard.originating_source
        if kind == "HASATTR" and "attr" not in options:  # older torch names the attribute itself
            source = source if hasattr(source, "member") else source.base
            if not hasattr(source, "member"):  # a function's code
                return
            source, options = source.base, {"attr": source.member}
        place, value = self.place_of(source)
        if kind == "DUPLICATE_INPUT":
            self.aliases.append(f"{guard.name} is {compat.path_of(options['source_b'])}")
        elif kind == "TENSOR_MATCH" and not compat.dynamo_guards.match_on_id_for_tensor(guard):
            place.checks |= dict.fromkeys(self._tensor_checks(guard, value))
        elif kind in ("CLOSURE_MATCH", "FUNCTION_CODE_MATCH") and type(value) is FunctionType:
            place.checks |= dict.fromkeys([("is", "{}.__code__"), ("once", "{}")])
        elif kind in ("TENSOR_MATCH", "CLOSURE_MATCH") or value is None or type(value) in (bool, CodeType):
            place.checks[IDENTITY] = None
        elif kind in CHECKS and all(
            type(options.get(name)) in (str, bytes, int, type(None)) for name in ("key", "attr")
        ):
            place.checks |= {(how, code.format("{}", **options)): None for how, code in CHECKS[kind]}
            if source in self.weights:  # its fingerprint tells of later changes
                place.checks["once", "({}.shape, {}.stride(), {}.dtype, {}.device)"] = None
        else:
            raise NotCapturable(f"it depends on {guard.name} in a way that we cannot check ({kind})")

    def _tensor_checks(self, guard: Any, value: Tensor) -> Iterator[Any]:
        yield from (TYPE, ("equals", "tensor_kind({})"))
        geometry = self.output.input_source_to_sizes_strides[guard.originating_source]
        for name in ("size", "stride"):
            first = 2 if name == "stride" and guard.name in self.caches else 0
            fixed = [dim for dim, size in enumerate(geometry[name]) if _is_fixed(size) and dim >= first]
            if len(fixed) == value.dim():
                yield "equals", f"{{}}.{name}()"
            else:
                yield from (
                    ("equals", f"{{}}.shape[{dim}]" if name == "size" else f"{{}}.stride({dim})") for dim in fixed
                )
        if not isinstance(value, nn.Parameter) and all(each is not value for each in self.inputs):
            self.inputs.append(value)
            yield "do", "inputs.add(id({}))"

    def with_short_names(self, conditions: list[str]) -> list[str]:
        """Each tensor is asked for its sizes and strides once, where the walk passes it."""
        names: dict[str, str] = defaultdict(lambda: f"geometry_{len(names)}")
        paths = sorted((path for path, value in self.values.items() if isinstance(value, Tensor)), key=len)[::-1]
        text = "\n".join(conditions)
        for path in (path for path in paths if path in text):
            for query in (".size()", ".stride()"):
                pattern = rf"(?<![\w.\]]){re.escape(path + query)}"
                text, count = re.subn(pattern, names[path + query], text)
                if count:
                    value = "strides_of({})" if query == ".stride()" else "{}.size()"
                    self.places[path].checks["do", f"{names[path + query]} = {value}"] = None
        return text.splitlines()


def _walk(place: _Place, depth: int) -> Iterator[Step]:
    access = place.access
    if access == "dict({}.__dict__)" and all(each.access.startswith("{}[") for each in place.children):
        access = "{}.__dict__"  # a class's members need not be copied to be looked up
    yield Step(depth, "go", access.replace("{}", f"v{depth - 1}", 1) if depth else access)
    implied = {KEYS, LENGTH} if KEY_ORDER in place.checks else set()
    for kind, code in sorted(place.checks.keys() - implied, key=lambda check: (check != TYPE, check)):
        yield Step(depth, kind, code.replace("{}", f"v{depth}"))
    for child in sorted(place.children, key=lambda each: each.access):
        yield from _walk(child, depth + 1)


def _without_layouts(conditions: list[str], caches: Collection[str]) -> list[str]:
    """Neither a cache's outer strides matter, nor the tensor that it is a view of."""
    on_outer_stride = re.compile(r"(?:\d+ <= )?(.*?)\.stride\(\)\[[01]\](?: ==|$)")
    kept = [each for each in conditions if not ((found := on_outer_stride.match(each)) and found[1] in caches)]
    of_a_base = re.compile("|".join(re.escape(f"{path}._base.") for path in caches) or "(?!)")
    are_tied = any(re.search(r"\b[LG]\[", of_a_base.sub("", each)) for each in kept if of_a_base.search(each))
    return kept if are_tied else [each for each in kept if not of_a_base.search(each)]


def steps_of(
    output: Any, caches: Collection[str] = (), weights: Collection[Any] = (), is_wanted: Callable[[str], bool] = bool
) -> list[Step]:
    """`output` is Dynamo's record of the frame. The arguments come first, since a call differs most often in those.

    The tensors at the paths `caches` may have any strides in their first two dimensions. Those at the sources `weights`
    have a guard on their type alone. `is_wanted` is asked about each guard's path, and each condition on sizes.
    """
    tree = _Tree(output, caches, weights)
    size_conditions = _without_layouts(list(filter(is_wanted, compat.size_conditions(output))), caches)
    for guard in list(output.guards):
        if guard.create_fn_name() not in ("SHAPE_ENV", *OF_THE_PROCESS) and is_wanted(guard.name):
            tree.add(guard)
    for source in output.guard_on_key_order:
        if is_wanted(compat.path_of(source)):
            tree.place_of(source)[0].checks[KEY_ORDER] = None
    conditions = [*tree.aliases, *tree.with_short_names(size_conditions), f"len(inputs) == {len(tree.inputs)}"]
    roots = sorted(tree.roots, key=lambda each: ("args" not in each.access, each.access))
    given = sum("args" in each.access for each in roots)
    # The conditions on sizes come as early as the tensors that they read allow.
    is_early = not any(check[0] == "do" for root in roots[given:] for check in _all_checks(root) if "=" in check[1])
    sizes = [Step(0, "true", each) for each in conditions[:-1]]
    walks = [[step for root in part for step in _walk(root, 0)] for part in (roots[:given], roots[given:])]
    middle = [*sizes, *walks[1]] if is_early else [*walks[1], *sizes]
    return [Step(0, "equals", "process_state()"), *walks[0], *middle, Step(0, "true", conditions[-1])]


def _all_checks(place: _Place) -> Iterator[Any]:
    yield from place.checks
    for child in place.children:
        yield from _all_checks(child)


def spelled_out(steps: list[Step]) -> Iterator[str]:
    """The code of each step, with the whole path in the place of each variable."""
    names: dict[str, str] = {}
    for depth, kind, code in steps:
        target, _, value = code.partition(" = ") if kind == "do" else (f"v{depth}", "", code)
        yield (in_full := _VARIABLE.sub(lambda found: names.get(found[0], found[0]), value))
        if kind in ("go", "do"):
            names[target] = in_full


def without(steps: list[Step], paths: set[str]) -> list[Step]:
    """Those that read nothing at these paths."""
    return [step for step, code in zip(steps, spelled_out(steps), strict=True) if not any(x in code for x in paths)]


def joined(*walks: list[Step]) -> list[Step]:
    """Each walk counts its own inputs."""
    return [step for walk in walks for step in (Step(0, "do", "inputs = set()"), *walk)]
