"""Arithmetic, comparisons, casts and fills, as expressions in postfix order. docs/programs.md lists their functions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._fx.nodes import require
from torch_ext._ir import engine
from torch_ext._lowering import views
from torch_ext._lowering.activations import ACTIVATIONS, activation_of

aten = torch.ops.aten
REALS, INTEGERS = (torch.float32,), (torch.int64, torch.int32)
NUMBERS = (*REALS, *INTEGERS)
ANY = (*NUMBERS, torch.bool)
CASTS = (
    *(aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.to.other),
    *(aten._to_copy.default, aten.type_as.default),
)
# PyTorch's result is the same whatever the sign of a zero, as the C library's need not be.
POWERS: dict[float, Callable[[Any], list[Any]]] = {
    1: lambda x: x,
    2: lambda x: [*x, *x, "multiply"],
    3: lambda x: [*x, *x, "multiply", *x, "multiply"],
    0.5: lambda x: [*x, "sqrt"],
    -0.5: lambda x: [1.0, *x, "sqrt", "divide"],
    -1: lambda x: [1.0, *x, "divide"],
    -2: lambda x: [1.0, *x, *x, "multiply", "divide"],
}


def _lane(dtype: torch.dtype) -> str:
    return "real" if dtype.is_floating_point else "truth" if dtype == torch.bool else "integer"


def _dtype_of(tensor: Any) -> Any:
    return tensor.dtype if isinstance(tensor, Tensor) else nodes.dtype(tensor)


def operand(value: Any, dtype: Any) -> list[Any]:
    """A tensor, a size or a number, converted as PyTorch would."""
    if isinstance(value, Tensor) and value.dtype == torch.float64:
        value = value.to(dtype)
    if isinstance(value, bool | int | float):
        limit = math.inf if dtype not in INTEGERS else torch.iinfo(dtype).max
        require(
            not abs(value) > limit and (math.isfinite(value) or dtype not in INTEGERS),
            "its number does not fit its dtype",
        )
        return (
            [float(value)]
            if dtype.is_floating_point
            else [int(bool(value)), "truth"]
            if dtype == torch.bool
            else [int(value)]
        )
    if isinstance(value, fx.Node) and nodes.dtype(value) is None:
        require(facts(value).python_type in (int, float), "its operand is no number")
        if facts(value).python_type is int:
            return [value] if dtype in INTEGERS else [value, _lane(dtype)]
        value = nodes.add_helper(value.next, aten.scalar_tensor.default, value, dtype=torch.float32, sizes=(), of=value)
        describe(value, value, dtype=torch.float32, python_type=None, sure_dtype=True)
    require(isinstance(value, Tensor | fx.Node), "its operand is no real number")
    engine.require_supported(value)
    require(dtype != torch.int32 or _dtype_of(value) != torch.int64, "it narrows an integer")
    return [value] if _lane(_dtype_of(value)) == _lane(dtype) else [value, _lane(dtype)]


def expression(like: fx.Node, tokens: list[Any], dtype: Any = None) -> fx.Node:
    node = engine.add_glue(like, "elementwise", [], expression=tokens, dtype=dtype or nodes.dtype(like))
    return describe(node, node, dtype=dtype or nodes.dtype(like))


def converted(like: fx.Node, value: Any, dtype: torch.dtype) -> Any:
    if _dtype_of(value) == dtype:
        return value
    node = expression(like, [value, *[_lane(dtype)] * (_lane(dtype) != _lane(_dtype_of(value)))], dtype)
    return describe(node, node, shape=nodes.sizes(value))


def _rule(dtypes: tuple[torch.dtype, ...], build: Callable[..., list[Any]], *names: str) -> nodes.Rule:
    """`build` takes the arguments of these names, or else all of them, in the result's dtype."""

    def lower(node: fx.Node) -> fx.Node:
        engine.require_supported(node, dtypes=dtypes)
        given = [node.kwargs[name] for name in names or node.kwargs]
        return expression(node, build(*(each if each is None else operand(each, facts(node).dtype) for each in given)))

    return lower


def _call(function: str) -> Callable[..., list[Any]]:
    return lambda *operands: [*(token for each in operands for token in each), function]


def _scaled(term: list[Any], alpha: list[Any]) -> list[Any]:
    return term if alpha == [1] else [*term, *alpha, "multiply"]


def _clamped(x: list[Any], low: Any, high: Any) -> list[Any]:
    return [*x, *([*low, "maximum"] if low else []), *([*high, "minimum"] if high else [])]


def _common_dtype(a: Any, b: Any) -> torch.dtype:
    def example(value: Any) -> Any:
        if not isinstance(value, fx.Node):
            return value
        if nodes.dtype(value) is None:
            return (facts(value).python_type or int)(1)
        return torch.empty([1] * len(nodes.shape(value)), dtype=nodes.dtype(value), device="meta")

    dtype = torch.result_type(example(a), example(b))
    require(dtype in ANY, f"its dtype is {str(dtype).removeprefix('torch.')}")
    return dtype


def _comparison(function: str, swaps: bool = False) -> nodes.Rule:
    def lower(node: fx.Node) -> fx.Node:
        a, b = list(node.kwargs.values())[:: -1 if swaps else 1]
        dtype = _common_dtype(a, b)
        return expression(node, [*operand(a, dtype), *operand(b, dtype), function])

    return lower


def _classification(build: Callable[[list[Any]], list[Any]]) -> nodes.Rule:
    def lower(node: fx.Node) -> fx.Node:
        engine.require_supported(source := nodes.first_input(node), dtypes=REALS)
        return expression(node, build([source]))

    return lower


def _choice(node: fx.Node, condition: Any, a: Any, b: Any) -> fx.Node:
    engine.require_supported(node, dtypes=ANY)
    dtype: Any = nodes.dtype(node)
    return expression(node, [*operand(condition, torch.bool), *operand(a, dtype), *operand(b, dtype), "where"])


def _power(node: fx.Node) -> fx.Node:
    _, exponent = node.kwargs.values()
    special = POWERS.get(exponent) if isinstance(exponent, int | float) else None
    is_whole = special is not None and exponent in (1, 2, 3)
    return _rule(NUMBERS if is_whole else REALS, *([special, "self"] if special else [_call("power")]))(node)  # type: ignore[arg-type]


def _division(node: fx.Node) -> fx.Node:
    mode = node.kwargs["rounding_mode"]
    require(mode != "trunc", "it rounds towards zero")
    return _rule(INTEGERS if mode else REALS, _call("floor_divide" if mode else "divide"), "self", "other")(node)


def activation_token(activation: list[Any]) -> str:
    return ":".join(map(str, activation))


def _activation(node: fx.Node) -> fx.Node:
    if nodes.packet(node) in (aten.clamp, aten.clamp_min):
        bounds = [node.kwargs["min"], node.kwargs.get("max")]
        engine.require_supported(node, dtypes=NUMBERS)
        terms = [
            each if each is None else operand(each, facts(node).dtype) for each in (nodes.first_input(node), *bounds)
        ]  # type: ignore[arg-type]
        return expression(node, _clamped(*terms))  # type: ignore[arg-type]
    return _rule(REALS, _call(activation_token(activation_of(node))), "self")(node)


def _require_cpu(node: fx.Node) -> None:
    engine.require_supported(node)
    is_dense = node.kwargs.get("layout") in (None, torch.strided) and not node.kwargs.get("pin_memory")
    require(is_dense and str(node.kwargs.get("device") or "cpu") == "cpu", "it leaves the CPU")


def _cast(node: fx.Node) -> Any:
    _require_cpu(node)
    engine.require_supported(source := nodes.first_input(node))
    is_narrow_integer = nodes.dtype(node) in (torch.int32, torch.int8, torch.uint8)
    require(not (is_narrow_integer and _dtype_of(source).is_floating_point), "a float may lie outside that dtype")
    return converted(node, source, facts(node).dtype)  # type: ignore[arg-type]


def _fill(node: fx.Node) -> fx.Node:
    """`zeros`, `ones`, `full` and their relatives."""
    _require_cpu(node)
    values, dtype = nodes.arguments(node), facts(node).dtype
    assert dtype is not None
    value = values.get("fill_value", values.get("s", int("ones" in nodes.label(node))))
    require(not isinstance(value, fx.Node) or facts(value).python_type is int, "its value is computed in Python")
    scalar = expression(node, operand(value, dtype))
    return views.expanded(node, describe(scalar, scalar, shape=()), values.get("size", []))


def _arange(node: fx.Node) -> Any:
    _require_cpu(node)
    given = [node.kwargs.get(name, default) for name, default in (("start", 0), ("end", 0), ("step", 1))]
    start, end, step = (int(each) if type(each) is float and each.is_integer() else each for each in given)
    engine.require_integers(start, end)
    require(isinstance(step, int) and 0 < step < 2**31, "its step is no positive integer")
    return converted(node, arange(node, start, end, step), facts(node).dtype)  # type: ignore[arg-type]


def arange(like: fx.Node, start: Any, end: Any, step: int = 1) -> fx.Node:
    node = engine.add_glue(like, "arange", [], start=start, end=end, step=step)
    return describe(node, node, dtype=torch.int64)


def _triangle(node: fx.Node) -> fx.Node:
    source, diagonal = nodes.arguments(node).values()
    engine.require_supported(node, source, dtypes=ANY)
    dtype: Any = nodes.dtype(node)
    rows, columns = (arange(node, 0, nodes.size_of(node, source, dim)) for dim in (-2, -1))
    sides: list[list[Any]] = [[views.reshaped(node, rows, [-1, 1]), *operand(diagonal, torch.int64), "add"], [columns]]
    lower, upper = sides if node.target is aten.triu.default else sides[::-1]
    return expression(node, [*lower, *upper, "less_equal", source, *operand(0, dtype), "where"])


def _overloads(packet: Any, *names: str) -> list[Any]:
    return [getattr(packet, name) for name in names or ("Tensor", "Scalar")]


_FALSE = [0, "truth"]
_FAMILIES: list[tuple[list[Any], nodes.Rule]] = [
    (_overloads(aten.add), _rule(NUMBERS, lambda a, b, alpha: [*a, *_scaled(b, alpha), "add"])),
    (_overloads(aten.sub), _rule(NUMBERS, lambda a, b, alpha: [*a, *_scaled(b, alpha), "subtract"])),
    (_overloads(aten.rsub), _rule(NUMBERS, lambda a, b, alpha: [*b, *_scaled(a, alpha), "subtract"])),
    (_overloads(aten.mul), _rule(ANY, _call("multiply"))),
    ([aten.addcmul.default], _rule(NUMBERS, lambda a, b, c, value: [*a, *_scaled(b, value), *c, "multiply", "add"])),
    ([aten.addcdiv.default], _rule(REALS, lambda a, b, c, value: [*a, *_scaled(b, value), *c, "divide", "add"])),
    (_overloads(aten.div), _rule(REALS, _call("divide"))),
    (_overloads(aten.div, "Tensor_mode", "Scalar_mode"), _division),
    (_overloads(aten.floor_divide, "default", "Scalar"), _rule(INTEGERS, _call("floor_divide"))),
    (_overloads(aten.remainder), _rule(INTEGERS, _call("remainder"))),
    ([aten.maximum.default, aten.max.other, aten.clamp_min.Tensor], _rule(ANY, _call("maximum"))),
    (
        [aten.minimum.default, aten.min.other, *_overloads(aten.clamp_max, "default", "Tensor")],
        _rule(ANY, _call("minimum")),
    ),
    ([aten.clamp.Tensor], _rule(NUMBERS, _clamped)),
    (_overloads(aten.pow, "Tensor_Scalar", "Tensor_Tensor", "Scalar"), _power),
    ([aten.square.default], _rule(NUMBERS, POWERS[2])),
    ([aten.rsqrt.default], _rule(REALS, POWERS[-0.5])),
    ([aten.reciprocal.default], _rule(REALS, POWERS[-1])),
    ([aten.neg.default], _rule(NUMBERS, _call("negate"))),
    ([aten.abs.default], _rule(NUMBERS, _call("abs"))),
    ([aten.ceil.default], _rule(REALS, lambda x: [*x, "negate", "floor", "negate"])),
    *(
        ([getattr(aten, name).default], _rule(REALS, _call(name)))
        for name in ("exp", "log", "sqrt", "sin", "cos", "erf", "floor", "round")
    ),
    (list(ACTIVATIONS), _activation),
    (_overloads(aten.eq), _comparison("equal")),
    (_overloads(aten.ne), _comparison("not_equal")),
    (_overloads(aten.lt), _comparison("less")),
    (_overloads(aten.le), _comparison("less_equal")),
    (_overloads(aten.gt), _comparison("less", swaps=True)),
    (_overloads(aten.ge), _comparison("less_equal", swaps=True)),
    ([aten.isnan.default], _classification(lambda x: [*x, *x, "not_equal"])),
    ([aten.isinf.default], _classification(lambda x: [*x, "abs", math.inf, "equal"])),
    ([aten.isfinite.default], _classification(lambda x: [*x, "abs", math.inf, "less"])),
    ([aten.logical_and.default, aten.bitwise_and.Tensor, aten.__and__.Tensor], _rule((torch.bool,), _call("minimum"))),
    ([aten.logical_or.default, aten.bitwise_or.Tensor, aten.__or__.Tensor], _rule((torch.bool,), _call("maximum"))),
    (
        [aten.logical_xor.default, aten.bitwise_xor.Tensor, aten.__xor__.Tensor],
        _rule((torch.bool,), _call("not_equal")),
    ),
    ([aten.logical_not.default, aten.bitwise_not.default], _rule((torch.bool,), lambda x: [*x, *_FALSE, "equal"])),
    (_overloads(aten.where, "self", "ScalarSelf", "ScalarOther", "Scalar"), lambda n: _choice(n, *n.kwargs.values())),
    (_overloads(aten.masked_fill), lambda n: _choice(n, n.kwargs["mask"], n.kwargs["value"], n.kwargs["self"])),
    (list(CASTS), _cast),
    ([aten.zeros.default, aten.ones.default, aten.full.default, aten.scalar_tensor.default], _fill),
    (_overloads(aten.arange, "default", "start", "start_step"), _arange),
    ([aten.tril.default, aten.triu.default], _triangle),
]
GLUE: nodes.Rules = {target: rule for targets, rule in _FAMILIES for target in targets}
