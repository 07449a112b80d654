"""Calibrates a model, and chooses each layer's precision. It sees the copying form and the in-place form alike."""

import bisect
import dataclasses
import math
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from torch_ext._frontend.observe import cloned, run_example
from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._fx.layouts import tensors_anywhere_in
from torch_ext._passes.rotated_int8 import can_round
from torch_ext._quantization.batches import Call, samples_in, with_samples
from torch_ext._quantization.layers import layer_of, layers_of
from torch_ext._quantization.observers import Statistics
from torch_ext._quantization.plan import Int8Plan
from torch_ext._quantization.recipe import ROTATED, Recipe, can_be_int8
from torch_ext._quantization.trained import is_trained

Visit = Callable[[fx.Node, dict[fx.Node, Any]], None]

WORST_LINEAR_ERROR = 0.03  # that one linear layer may add to its tokens
DEFAULT_ERROR = 0.1  # the bound where none is given; ResNet-50 has 7.5% with all its layers in int8
TRANSFORMER_ERROR = 0.03  # the same for a model with attention, where an error can grow tenfold from one layer on
FEW_SCORES = 16  # an output no wider is taken for a decision, and held to a third of that
ATTENTION = (torch.ops.aten.scaled_dot_product_attention, torch.ops.aten.softmax)
HELD_OUT_EVERY = 4  # batches
MOST_HELD_OUT = 32  # samples, or else one batch
RANKING_SAMPLES = 2
LEAST_INT16_ERROR = 1e-4  # int16 could meet a lower bound only on a CPU that does not use it
MARGIN = 0.9  # of the bound, since other data gives another error


class Form(Protocol):
    graphs: list[fx.Graph]  # prepared; in place, they appear as the calls come

    def fitted(self, call: Call) -> list[Call]:
        """Calls on the same data, of sizes that the graphs take."""

    def observe(self, call: Call, visit: Visit) -> Any:
        """Runs the float graphs node by node."""

    def runner(self, recipe: Recipe) -> Callable[..., Any]: ...


def largest_error(results: Iterable[Sequence[Any]]) -> float:
    """Over the outputs, of the relative error in the 2-norm over all the calls. Each result is (actual, expected)."""
    squares: dict[int, Tensor] = {}
    for actual, expected in results:
        ours, theirs = tensors_anywhere_in(actual), tensors_anywhere_in(expected)
        if [each.shape for each in ours] != [each.shape for each in theirs]:
            return math.inf
        for index, (a, e) in enumerate(zip(ours, theirs, strict=True)):
            a, e = a.double(), e.double()
            wrong = torch.where((a == e) | (a.isnan() & e.isnan()), 0, a - e).nan_to_num(math.inf, math.inf, math.inf)
            both = torch.stack([wrong.square().sum(), e.nan_to_num(0, 0, 0).square().sum()])
            squares[index] = squares.get(index, 0) + both
    return max((float(wrong / whole) ** 0.5 for wrong, whole in squares.values() if wrong > 0), default=0.0)


def _token_error(actual: Tensor, expected: Tensor) -> float:
    """A few huge tokens would hide what happens to the others."""
    dim = 1 if expected.dim() == 4 else -1
    norms = expected.norm(dim=dim)
    return float(
        ((actual - expected).norm(dim=dim) / norms.clamp(min=1e-30).maximum(norms.median())).square().mean() ** 0.5
    )


class Tuner:
    def __init__(self, form: Form, recipe: Recipe, progress: bool) -> None:
        self.form, self.recipe, self.progress = form, recipe, progress
        self._judged: list[Call] = []
        self._first: Call = ((), {})
        self._compared: Callable[[Any], list[Tensor]] = tensors_anywhere_in  # the outputs whose error counts
        self._reasons: dict[Hashable, str] = {}

    def _show(self, text: str) -> None:
        if self.progress:
            print(f"\rtorch_ext: {text:<50}", end="", file=sys.stderr, flush=True)

    def _bar(self, text: str, done: int, total: int) -> None:
        self._show(f"{text} [{'#' * (20 * done // total):<20}] {done}/{total}")

    def _layers(self) -> dict[Hashable, fx.Node]:
        return {facts(layer.node).key: layer.node for graph in self.form.graphs for layer in layers_of(graph)}

    def calibrate(self, calls: Iterable[Call], total: int | None, clips: bool, holds_out: bool) -> None:
        statistics: dict[Hashable, Statistics] = {}
        watched: dict[fx.Graph, set[fx.Node]] = {}
        unbounded: set[Hashable] = set()  # such as a max-pool's input that is padded with -inf; they stay floats

        def visit(node: fx.Node, values: dict[fx.Node, Any]) -> None:
            if node.graph not in watched:
                watched[node.graph] = self._start_on(node.graph)
            if node in watched[node.graph]:
                own = statistics.get(facts(node).key) or statistics.setdefault(facts(node).key, Statistics())
                try:
                    if isinstance(values[node], Tensor):
                        own.add(values[node], repr(facts(node).name or node.name))
                except ValueError as error:
                    if any(map(layer_of, (node, *node.users))):
                        raise ValueError(f"quantize: calibration batch {index} gives {error}") from None
                    unbounded.add(facts(node).key)

        for index, call in enumerate(calls):
            self._show(f"calibrating on batch {index + 1}{'' if total is None else f' of {total}'}")
            if any(tensor.isnan().any() for tensor in tensors_anywhere_in(call)):
                raise ValueError(f"quantize: calibration batch {index} holds a NaN")
            fitted = self.form.fitted(call)
            self._first = self._first if index else cloned(call)
            is_judged = index % HELD_OUT_EVERY == 1 and sum(map(samples_in, self._judged)) < MOST_HELD_OUT
            if is_judged:
                self._judged += cloned(fitted)
            for each in [] if is_judged and holds_out else fitted:
                self.form.observe(cloned(each), visit)
        self.recipe.summaries = {key: each.summary(clips) for key, each in statistics.items() if key not in unbounded}

    def _is_transformer(self) -> bool:
        if any(map(is_trained, self.form.graphs)):
            return False
        attends = any(nodes.packet(node) in ATTENTION for graph in self.form.graphs for node in graph.nodes)
        return attends and any(facts(node).linear and len(nodes.shape(node)) > 2 for node in self._layers().values())

    def _start_on(self, graph: fx.Graph) -> set[fx.Node]:
        """Returns the nodes whose ranges any choice of precisions could need."""
        trained = is_trained(graph)
        for layer in layers_of(graph):
            self.recipe.precisions[facts(layer.node).key] = "int8" if can_be_int8(layer, trained) else "float32"
        layers = [layer.node for layer in layers_of(graph) if self.recipe.precision_of(layer.node) == "int8"]
        return set() if trained else Int8Plan(graph, layers).wanted()

    def move_what_uint8_cannot_hold(self) -> None:
        recipe = self.recipe
        rewriters = {graph: recipe.rewriter(graph) for graph in self.form.graphs}

        def visit(node: fx.Node, values: dict[fx.Node, Any]) -> None:
            rewriter = rewriters.get(node.graph)
            if rewriter is None or node not in rewriter.plan.layers or values[node].numel() == 0:
                return
            actual, source = rewriter.simulated(node, values), rewriter.plan.layers[node].source
            recipe.errors[facts(node).key] = largest_error([(actual, values[node])])
            if not rewriter.is_calibrated:
                return
            if (facts(node).linear and _token_error(actual, values[node]) > WORST_LINEAR_ERROR) or (
                rewriter.smoothing(source) is None and recipe.summaries[facts(source).key].too_wide
            ):
                recipe.precisions[facts(node).key] = "int16"
                self._reasons[facts(node).key] = "its input has outliers"

        self.form.observe(cloned(self._first), visit)

    def _ranked(self, call: Call) -> list[Hashable]:
        """The int8 layers, those first that add most to the outputs' error for the work that they save."""
        rewriters = {graph: self.recipe.rewriter(graph) for graph in self.form.graphs}
        layers = {facts(node).key: node for each in rewriters.values() for node in each.plan.layers}

        def run(key: Hashable) -> Any:
            def visit(node: fx.Node, values: dict[fx.Node, Any]) -> None:
                if facts(node).key == key and node.graph in rewriters and node in rewriters[node.graph].plan.layers:
                    values[node] = rewriters[node.graph].simulated(node, values)

            return self._compared(self.form.observe(cloned(call), visit))

        expected, harm = run(None), {}
        # Leaving int8 also costs a pass over the layer's input and its output.
        for done, (key, node) in enumerate(layers.items(), 1):
            cost = 1 + facts(node).multiply_adds + 64 * facts(node).elements
            harm[key] = largest_error([(run(key), expected)]) ** 2 / cost
            self._bar("weighing layers", done, len(layers))
        return sorted(harm, key=harm.__getitem__, reverse=True)

    def _few_samples(self, call: Call, model: Callable[..., Any]) -> Call:
        few = with_samples(call, torch.arange(min(RANKING_SAMPLES, samples_in(call))))
        try:
            model(*cloned(few[0]), **cloned(few[1]))
            self.form.observe(cloned(few), lambda *_: None)
        except Exception:  # that was no batch; the model's own errors can be of any type
            return call
        return few

    def meet(self, max_error: float | None, plain: Any) -> None:
        """`plain` gives the float model's results."""
        if max_error is None and any(map(is_trained, self.form.graphs)):
            return  # the model itself rounds, and is reproduced
        if not (outputs := tensors_anywhere_in(run_example(plain, *self._first))):
            raise ValueError(
                "quantize: the model returns no tensor, in any mapping, sequence or dataclass, so its error cannot be "
                "measured. Quantize a submodule that returns tensors."
            )
        if max_error is not None:
            for key, node in self._layers().items():  # the rotation copes with outliers
                if key in self._reasons and can_round(node):
                    self.recipe.precisions[key] = ROTATED
            error = self._climb(max_error, plain, self._judged or [self._first], "to meet max_error", rotates=True)
            self._note_error(error, max_error)
            return
        floats = [each for each in outputs if each.is_floating_point()]
        if floats:  # a near tie can flip a label at any precision
            self._compared = lambda result: [x for x in tensors_anywhere_in(result) if x.is_floating_point()]
        calls, error = [self._first, *self._judged], math.inf
        # A model that draws random numbers differs from itself by this much.
        noise = largest_error([[self._compared(plain(*args, **kwargs)) for args, kwargs in cloned(calls[:1] * 2)]])
        if self._is_transformer():
            bound = TRANSFORMER_ERROR / (3 if any(x.dim() and x.size(-1) <= FEW_SCORES for x in floats) else 1)
            error = self._climb(bound + 2 * noise, plain, calls, f"to keep a transformer within {bound:.0%}", "int16")
        if error > DEFAULT_ERROR + 2 * noise:
            error = self._climb(DEFAULT_ERROR + 2 * noise, plain, calls, f"to stay within {DEFAULT_ERROR:.0%}")
        self.recipe.notes.append(f"The largest error of an output is {error:.3g}, on the calibration data.")

    def _climb(
        self,
        bound: float,
        model: Callable[..., Any],
        calls: list[Call],
        reason: str,
        top: str = "float32",
        rotates: bool = False,
    ) -> float:
        """Takes the fewest steps up a ladder that ends with every layer in `top`. Returns the error there."""
        expected = [self._compared(model(*args, **kwargs)) for args, kwargs in cloned(calls)]
        ladder: list[tuple[Hashable, str]] = []
        errors: dict[int, float] = {}

        def after(steps: int) -> Recipe:
            precisions = self.recipe.precisions | dict(ladder[:steps])
            return dataclasses.replace(self.recipe, precisions=precisions, rest=precisions.pop(None, "int16"))

        def suffices(steps: int) -> bool:
            if steps not in errors:
                runner = self.form.runner(after(steps))
                actual = (self._compared(runner(*args, **kwargs)) for args, kwargs in cloned(calls))
                errors[steps] = largest_error(zip(actual, expected, strict=True))
                self._bar("trying mixes", len(errors), max(len(errors), len(ladder).bit_length() + 1))
            return errors[steps] <= MARGIN * bound

        steps = 0
        if bound < LEAST_INT16_ERROR:
            ladder += [(key, "float32") for key in (None, *self.recipe.precisions)]
            suffices(steps := len(ladder))
        elif not suffices(0):
            ranked = self._ranked(self._few_samples(calls[0], model))
            others = [key for key, precision in self.recipe.precisions.items() if precision in ("int16", ROTATED)]
            layers = self._layers()
            ladder += [(key, ROTATED) for key in ranked if rotates and can_round(layers[key])]
            ladder += [(key, "int16") for key in (*ranked, *others) if self.recipe.precisions[key] != "int16"]
            ladder += [(key, top) for key in (None, *others, *ranked) if top == "float32"]
            steps = bisect.bisect_left(range(len(ladder)), True, key=suffices)
            suffices(steps)
        self.recipe = after(steps)
        self._reasons |= dict.fromkeys(dict(ladder[:steps]), reason)
        return errors[steps]

    def _note_error(self, error: float, bound: float) -> None:
        data = f"{sum(map(samples_in, self._judged))} held-out samples" if self._judged else "the calibration batch"
        self.recipe.notes.append(f"The largest error of an output is {error:.3g}, on {data}; max_error is {bound:g}.")
        complaints = []
        if not self._judged and any(self._first):  # a function's calls cannot be told apart
            complaints.append(
                "there was too little data to hold out, so other data may give more error. Pass two batches or more"
            )
        if error > bound:
            complaints.append(f"max_error={bound:g} cannot be met: even float32 differs from the model by {error:.3g}")
        for complaint in complaints:
            self.recipe.notes.append(f"Warning: {complaint}.")
            warnings.warn(f"quantize: {complaint}.", stacklevel=4)

    def finish(self) -> Recipe:
        if self.progress:
            print(file=sys.stderr)
        moved: dict[tuple[str, str], list[str]] = {}
        for key, node in self._layers().items():
            if key in self._reasons:
                names = moved.setdefault((self.recipe.precisions[key], self._reasons[key]), [])
                names.append(facts(node).name or "(top level)")
        for (precision, reason), names in moved.items():
            self.recipe.notes.append(
                f"Moved to {precision} ({reason}), where last bits may differ between CPUs: {', '.join(names)}."
            )
        if (
            not any(self.recipe.rewriter(graph).plan.layers for graph in self.form.graphs)
            and ROTATED not in self.recipe.precisions.values()
        ):
            warnings.warn("quantize: no layer runs in int8. See torch_ext.report(model).", stacklevel=3)
        return self.recipe
