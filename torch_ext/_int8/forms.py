"""The two forms of `quantize`, as the tuner sees them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from torch_ext._capture.capture import Capture
from torch_ext._capture.partition import Partition
from torch_ext._int8.blueprint import Blueprint
from torch_ext._int8.recipe import Recipe
from torch_ext._int8.tuning import Call, Visit
from torch_ext._passes import nodes
from torch_ext._runtime.build import graph_module
from torch_ext._runtime.emit import eager_function
from torch_ext._runtime.in_place import accelerate
from torch_ext._runtime.interface import filled


class _StandIn(nn.Module):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.run = run

    def forward(self, *inputs: Tensor) -> Any:
        return self.run(inputs)


class CopyingForm:
    def __init__(self, whole: Partition, recipe: Recipe) -> None:
        self._whole, self._visit = whole, None
        self._prepared = {name: recipe.prepared(part.graph, name) for name, part in whole.parts.items()}
        self.graphs = list(self._prepared.values())

        def stand_in(name: str, part: Capture) -> nn.Module:
            graph, outputs = self._prepared[name], part.interface.outputs
            return _StandIn(lambda inputs: filled(outputs, nodes.evaluate(graph, inputs, self._visit)))

        self._observed = whole.assemble(stand_in, plain=False)

    def observe(self, call: Call, visit: Visit) -> Any:
        self._visit = visit  # type: ignore[assignment]
        return self._observed(*call[0], **call[1])

    def _rewritten(self, recipe: Recipe) -> Partition:
        parts = {
            name: dataclasses.replace(part, graph=recipe.rewritten(self._prepared[name]))
            for name, part in self._whole.parts.items()
        }
        return dataclasses.replace(self._whole, parts=parts)

    def runner(self, recipe: Recipe) -> nn.Module:
        return self._rewritten(recipe).assemble()

    def result(self, recipe: Recipe) -> nn.Module:
        def build(name: str, part: Capture) -> nn.Module:
            module = graph_module(part)
            Blueprint(name, self._whole.parts[name], recipe.kept).attach(module, self._prepared[name], recipe)
            return module

        result = self._rewritten(recipe).assemble(build)
        vars(result)["report"] = "\n".join([vars(result)["report"], *recipe.notes])
        return result


class InPlaceForm:
    """While the model is being tuned, this stands in its ledger where the recipe later does."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
        self._visit: Visit | None = None
        self.graphs: list[fx.Graph] = []
        accelerate(model, self)

    def observe(self, call: Call, visit: Visit) -> Any:
        self._visit = visit
        return self._model(*call[0], **call[1])

    def runner(self, recipe: Recipe) -> nn.Module:
        self._recipe, self._visit = recipe, None
        return self._model

    def result(self, recipe: Recipe) -> nn.Module:
        accelerate(self._model, recipe)
        return self._model

    def finish(self, graph: fx.Graph) -> tuple[fx.Graph, Callable[..., Any]]:
        self.graphs.append(prepared := self._recipe.prepared(graph, None))
        built: list[Any] = [None]

        def run(_: Any, *inputs: Any) -> Any:
            if self._visit is not None:
                return tuple(nodes.evaluate(prepared, inputs, self._visit))
            if built[0] is not self._recipe:
                built[:] = self._recipe, *eager_function(self._recipe.rewritten(prepared))
            return built[1](built[2], *inputs)

        return graph, run
