"""Joins the view's scripts and style sheet, into a module for a widget or into one HTML file."""

import base64
import gzip
import hashlib
import json
from collections.abc import Sequence
from importlib import resources

from graphdsl.display.markup import escape, tag
from graphdsl.display.viewer.scene import Scene
from graphdsl.files import Format

_GENERATOR = '<meta name="generator" content="graphdsl">'
HTML = Format("a view of a graph", lambda file: _GENERATOR.encode() in file.read(200))

_SCRIPTS = "dom.js", "tree.js", "canvas.js", "camera.js", "panel.js", "viewer.js"
"""They share one module's names, since neither a widget nor a lone file can import another."""


def script(entry: str) -> str:
    """Return the JavaScript module that ends with the file `entry`."""
    return "\n".join(map(_read, [*_SCRIPTS, entry]))


def style_sheet() -> str:
    return _read("viewer.css")


def html_file(scene: Scene, title: str) -> str:
    """Return a page that holds the whole view. It may run one script, and load nothing."""
    code = script("file.js")
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        _GENERATOR,
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta name="color-scheme" content="light dark">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        tag("title", escape(title)),
        tag("style", style_sheet()),
        '<body class="graphdsl-file">',
        _data("scene", scene.to_json()),
        _data("sources", _packed([kernel.source for kernel in scene.kernels])),
        tag("script", code, type="module"),
    ]
    return "\n".join(lines) + "\n"


def _packed(sources: Sequence[str]) -> str:
    """Return JSON with each distinct text compressed, and each kernel's position among them."""
    places = {source: place for place, source in enumerate(dict.fromkeys(sources))}
    packed = (gzip.compress(x.encode(), 6, mtime=0) for x in places)
    texts = [base64.b64encode(x).decode() for x in packed]
    return json.dumps({"texts": texts, "places": [places[x] for x in sources]})


def _data(name: str, written: str) -> str:
    """Embed JSON in a page. With no `<` left in it, no name can end the element."""
    return tag("script", written.replace("<", "\\u003c"), type="application/json", id=name)


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
