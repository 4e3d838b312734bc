"""Reads the pictures in a notebook's output."""

import base64
from xml.etree import ElementTree

from tests.optional import require


def parsed(thing):
    return ElementTree.fromstring(thing._repr_html_())


def picture_of(thing):
    require("fast_sugiyama")
    _, data = parsed(thing).find(".//img").get("src").split(",")
    return ElementTree.fromstring(base64.b64decode(data))


def boxes(thing):
    """Return the texts of each box and frame, in order."""
    groups = [x for x in picture_of(thing).findall(".//{*}g") if x.find("{*}rect") is not None]
    return [[x.text for x in group.findall("{*}text")] for group in groups]
