"""The two forms of `quantize`, as the tuner sees them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_ext._capture.capture import Capture
from torch_ext._capture.partition import Partition
from torch_ext._int8.batches import Call, samples_in, with_samples
from torch_ext._int8.blueprint import Blueprint
from torch_ext._int8.recipe import Recipe
from torch_ext._int8.tuning import Visit
from torch_ext._passes import nodes
from torch_ext._runtime.build import graph_module
from torch_ext._runtime.calibrated_weights import checksums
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
    def __init__(self, whole: Partition, recipe: Recipe, example: Call) -> None:
        self._whole, self._visit, self._batch_size = whole, None, max(1, samples_in(example))
        self._prepared = {name: recipe.prepared(part.graph, name) for name, part in whole.parts.items()}
        self.graphs = list(self._prepared.values())

        self._left_out = 0  # batches
        self._met_other_sizes = False

        def stand_in(name: str, part: Capture) -> nn.Module:
            def run(inputs: Any) -> Any:
                if not part.rules.takes(inputs):
                    raise NotImplementedError("its graph does not take these sizes")
                return filled(part.interface.outputs, nodes.evaluate(self._prepared[name], inputs, self._visit))

            return _StandIn(run)

        self._observed = whole.assemble(stand_in, plain=False)

    def fitted(self, call: Call) -> list[Call]:
        """A graph whose batch is fixed gets the samples in batches of that size, some of them twice."""
        if (part := self._whole.parts.get("")) is None:
            return [call]

        def fits(each: Call) -> bool:
            tensors = part.interface.split(*each)[1]
            return tensors is None or part.rules.takes(tensors)  # other arguments raise in their turn

        if fits(call):
            return [call]
        self._met_other_sizes, count, size = True, samples_in(call), self._batch_size
        pieces = [with_samples(call, torch.arange(first, first + size) % count) for first in range(0, count, size)]
        self._left_out += not all(map(fits, pieces))
        return list(filter(fits, pieces))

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

        whole, notes = self._rewritten(recipe), list(recipe.notes)
        if self._met_other_sizes:
            whole.keeps_original, whole.precision = True, Recipe(recipe.kept, rest=recipe.rest, checksums={})
            notes.append(f"Sizes that the graph does not take, as some batches had, run in {recipe.rest}.")
        if self._left_out:
            notes.append(f"{self._left_out} batches had such sizes beside their batch size, and gave no ranges.")
        result = whole.assemble(build)
        vars(result)["report"] = "\n".join([vars(result)["report"], *notes])
        return result


class InPlaceForm:
    """While the model is being tuned, this stands in its ledger where the recipe later does."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
        self._visit: Visit | None = None
        self._checksums = checksums(model)
        self.graphs: list[fx.Graph] = []
        accelerate(model, self)

    def fitted(self, call: Call) -> list[Call]:
        return [call]

    def observe(self, call: Call, visit: Visit) -> Any:
        self._visit = visit
        return self._model(*call[0], **call[1])

    def runner(self, recipe: Recipe) -> nn.Module:
        self._recipe, self._visit = recipe, None
        return self._model

    def result(self, recipe: Recipe) -> nn.Module:
        weights = self._checksums.items() & checksums(self._model).items()  # what the calls have changed is state
        accelerate(self._model, dataclasses.replace(recipe, checksums=dict(weights)))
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
