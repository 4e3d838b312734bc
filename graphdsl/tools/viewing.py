"""`dml.view`, the interactive view of a builder or a model."""

import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

from graphdsl.backends.interface import KernelInfo
from graphdsl.builder import GraphBuilder, graph_of, marked_tensors
from graphdsl.display.drawing import draw
from graphdsl.display.markup import Picture, duration, heading, inline, page
from graphdsl.display.pages import INSTALL, shown_declarations
from graphdsl.display.viewer.bundle import HTML, html_file
from graphdsl.display.viewer.scene import Scene, Times
from graphdsl.errors import ArgumentError, ArgumentTypeError, MissingDependencyError
from graphdsl.files import as_path, saving
from graphdsl.graph.arguments import as_bool
from graphdsl.graph.records import Operator
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.index import Symbol
from graphdsl.runtime.model import Model, engine_of
from graphdsl.runtime.profiles import nearest
from graphdsl.runtime.size_checks import describe_sizes
from graphdsl.tools.cost.data import CostData


class View:
    """A graph to explore, from `dml.view`. In a notebook it is a widget."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the view as one .html file that needs no network, or its first picture as .svg.

        An earlier view or picture is replaced. Any other file is replaced only with `overwrite`.
        """
        target, overwrite = as_path(path, "the view's file"), as_bool(overwrite, "overwrite")
        if target.suffix.lower() == ".svg":
            self._picture().save(target, overwrite=overwrite)
        elif target.suffix.lower() in (".html", ".htm"):
            with saving(target, HTML, overwrite=overwrite) as file:
                file.write(html_file(self._scene, target.stem).encode())
        else:
            raise ArgumentError(f"a view is saved as .html or .svg, and not as {str(target)!r}")

    @functools.cached_property
    def widget(self) -> Any:
        """The view's widget, to put in a layout of ipywidgets."""
        _require("anywidget")
        from graphdsl.display.viewer.widget import GraphWidget

        return GraphWidget(self._scene)

    def __repr__(self) -> str:
        return f"<View of {self._scene.subtitle}>"

    def _repr_html_(self) -> str:
        """Return a picture, for a notebook that is read where no widget can run."""
        return page(heading("View", self._scene.subtitle), inline(self._picture()))

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = self.widget._repr_mimebundle_(**options)
        return data | {"text/plain": repr(self)}, metadata

    def _picture(self) -> Picture:
        return draw(self._scene.root, "The graph's operators")


def view(source: GraphBuilder | Model, cost: CostData | None = None) -> View:
    """Return an interactive view of a graph, in which to open scopes, search and pick operators.

    Nothing is compiled or run. A model's view has its kernels too, and with the `cost` that
    `CostModel` gave for the same graph, a view has times.
    """
    if not isinstance(source, GraphBuilder | Model):
        raise ArgumentTypeError(f"expected a Model or a GraphBuilder, not {type(source).__name__}")
    if not isinstance(cost, CostData | None):
        raise ArgumentTypeError(f"cost must come from CostModel, and not be {type(cost).__name__}")
    require_layout()
    return View(
        _model_scene(source, cost) if isinstance(source, Model) else _builder_scene(source, cost)
    )


def require_layout() -> None:
    """Raise, with what to install, unless the library that lays graphs out is there."""
    _require("fast_sugiyama")


def _builder_scene(builder: GraphBuilder, cost: CostData | None) -> Scene:
    outputs = marked_tensors(builder)
    declarations = shown_declarations(graph_of(builder), outputs)
    times = _times(cost, builder.operators, ())
    return Scene(declarations, outputs, _sizes(cost), (), times, _method(cost))


def _model_scene(model: Model, cost: CostData | None) -> Scene:
    engine, sizes = engine_of(model), _sizes(cost)
    network, profile = engine.network, nearest(engine.profiles, sizes)
    kernels = engine.kernels(profile) if engine.programs[profile].compiled else ()
    times = _times(cost, network.operators, kernels)
    setting = _method(cost) or (f"{engine.precision} on {engine.device}" if kernels else "")
    sizes = {**sizes, **engine.signature.fixed}
    return Scene(network.declarations, network.results, sizes, kernels, times, setting)


def _times(
    cost: CostData | None, operators: Sequence[Operator], kernels: Sequence[KernelInfo]
) -> Times:
    """Return the times in `cost`. A kernel has none if another device or fusion was measured."""
    if cost is None:
        return Times()
    cost.get_whole_time_ms()
    if [(x.name, x.kind) for x in cost.operators] != [(x.name, x.kind) for x in operators]:
        raise ArgumentError("cost is that of another graph: their operators differ")
    own = {(x.name, x.operators) for x in kernels}
    return Times(
        {x.name: x.time_ms for x in cost.operators},
        {x.name: x.time_ms for x in cost.kernels if (x.name, x.operators) in own},
    )


def _sizes(cost: CostData | None) -> Sizes:
    return {Symbol(name): size for name, size in cost.sizes.items()} if cost else {}


def _method(cost: CostData | None) -> str:
    if cost is None:
        return ""
    sizes = f" at {describe_sizes(_sizes(cost))}" if cost.sizes else ""
    return f"{duration(cost.get_whole_time_ms())} on {cost.device}{sizes}, {cost.method}"


def _require(module: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(f"a view needs {module}. To get it, {INSTALL}") from error
