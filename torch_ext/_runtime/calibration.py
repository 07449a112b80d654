"""The two forms of `quantize`, as the tuner sees them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_ext._frontend.interface import filled
from torch_ext._fx import nodes
from torch_ext._quantization.batches import Call, samples_in, with_samples
from torch_ext._quantization.recipe import Recipe
from torch_ext._quantization.tuning import Visit
from torch_ext._runtime.calibrated_weights import checksums
from torch_ext._runtime.compiled import eager_function
from torch_ext._runtime.copying_form import Compiled, ModelCopy
from torch_ext._runtime.in_place import accelerate, in_pytorch


class _Function(nn.Module):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.run = run

    def forward(self, *inputs: Tensor) -> Any:
        return self.run(inputs)


class CopyingForm:
    def __init__(
        self, whole: ModelCopy, recipe: Recipe, example: Call, build: Callable[[str, Compiled], nn.Module]
    ) -> None:
        self._whole, self._build, self._visit, self._batch_size = whole, build, None, max(1, samples_in(example))
        self._prepared = {name: recipe.prepared(each.capture.graph, name) for name, each in whole.graphs.items()}
        self.graphs = list(self._prepared.values())
        self._left_out = 0  # batches
        self._met_other_sizes = False

        def observed(name: str, compiled: Compiled) -> nn.Module:
            def run(inputs: Any) -> Any:
                if not compiled.capture.rules.takes(inputs):
                    raise NotImplementedError("its graph does not take these sizes")
                return filled(
                    compiled.capture.interface.outputs, nodes.evaluate(self._prepared[name], inputs, self._visit)
                )

            return _Function(run)

        self._observed = whole.assemble(observed, plain=False)

    def fitted(self, call: Call) -> list[Call]:
        """A graph whose batch is fixed gets the samples in batches of that size, some of them twice."""
        if "" not in self._whole.graphs:
            return [call]
        whole = self._whole.graphs[""].capture

        def fits(each: Call) -> bool:
            tensors = whole.interface.split(*each)[1]
            return tensors is None or whole.rules.takes(tensors)  # other arguments raise in their turn

        if fits(call):
            return [call]
        self._met_other_sizes, count, size = True, samples_in(call), self._batch_size
        pieces = [with_samples(call, torch.arange(first, first + size) % count) for first in range(0, count, size)]
        self._left_out += not all(map(fits, pieces))
        return list(filter(fits, pieces))

    def observe(self, call: Call, visit: Visit) -> Any:
        self._visit = visit  # type: ignore[assignment]
        return self._observed(*call[0], **call[1])

    def _rewritten(self, recipe: Recipe) -> ModelCopy:
        graphs = {
            name: dataclasses.replace(each, finished=recipe.finished(self._prepared[name]), quantized=True)
            for name, each in self._whole.graphs.items()
        }
        return dataclasses.replace(self._whole, graphs=graphs, precision=Recipe(recipe.kept, rest=recipe.rest))

    def runner(self, recipe: Recipe) -> nn.Module:
        return self._rewritten(recipe).assemble(lambda _, compiled: compiled.module(rounds=True))

    def result(self, recipe: Recipe) -> nn.Module:
        whole, notes = self._rewritten(recipe), list(recipe.notes)
        if self._met_other_sizes:
            whole.keeps_original = True
            notes.append(f"Sizes that the graph does not take, as some batches had, run in {recipe.rest}.")
        if self._left_out:
            notes.append(f"{self._left_out} batches had such sizes beside their batch size, and were left out.")
        result = whole.assemble(self._build)
        vars(result)["report"] = "\n".join([vars(result)["report"], *notes])
        return result


class InPlaceForm:
    """While the model is being tuned, this stands in its statistics where the recipe later does."""

    def __init__(self, model: nn.Module, recipe: Recipe, run: Callable[..., Any]) -> None:
        """`run` is the model, or a function that calls it."""
        self._model, self._recipe, self._run = model, recipe, run
        self._visit: Visit | None = None
        self._checksums = checksums(model)
        self.graphs: list[fx.Graph] = []
        accelerate(model, self)

    def fitted(self, call: Call) -> list[Call]:
        return [call]

    def observe(self, call: Call, visit: Visit) -> Any:
        self._visit = visit
        return self._run(*call[0], **call[1])

    def runner(self, recipe: Recipe) -> Callable[..., Any]:
        self._recipe, self._visit = recipe, None
        return self._run

    def result(self, recipe: Recipe) -> nn.Module:
        weights = self._checksums.items() & checksums(self._model).items()  # what the calls have changed is state
        accelerate(self._model, dataclasses.replace(recipe, checksums=dict(weights)))
        return self._model

    def reference(self) -> Any:
        with in_pytorch():
            return self._run()

    def calibrated_weights(self, submodules: Any) -> None:
        return None

    def finish(self, graph: fx.Graph) -> tuple[fx.Graph, Callable[..., Any]]:
        self.graphs.append(prepared := self._recipe.prepared(graph, None))
        built: list[Any] = [None]

        def run(_: Any, *inputs: Any) -> Any:
            if self._visit is not None:
                return tuple(nodes.evaluate(prepared, inputs, self._visit))
            if built[0] is not self._recipe:
                built[:] = self._recipe, *eager_function(self._recipe.finished(prepared), rounds=True)
            return built[1](built[2], *inputs)

        return prepared, run
