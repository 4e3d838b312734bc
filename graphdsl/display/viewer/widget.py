"""The view as a Jupyter widget. Only a notebook imports this, since anywidget is slow to import."""

import anywidget
import traitlets

from graphdsl.display.viewer.bundle import script, style_sheet
from graphdsl.display.viewer.scene import Scene


class GraphWidget(anywidget.AnyWidget):
    """Shows a scene. A kernel's text is slow to write, so it is sent only when it is asked for."""

    _esm = script("widget.js")
    _css = style_sheet()
    scene = traitlets.Unicode().tag(sync=True)
    """As JSON text, since ipywidgets would search a dict, slowly, for binary buffers."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene=scene.to_json())
        self._kernels = scene.kernels
        self.on_msg(self._send_source)

    def _send_source(self, widget: object, request: dict[str, int], buffers: object) -> None:
        number = request["kernel"]
        self.send({"kernel": number, "source": self._kernels[number].source})
