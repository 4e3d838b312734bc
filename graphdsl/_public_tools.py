"""The other public names. They are imported later, so that running a model need not wait."""

from graphdsl.display.features import feature_maps
from graphdsl.onnx.exporter import to_onnx
from graphdsl.onnx.importer import from_onnx, include_onnx
from graphdsl.onnx.pytorch import from_torch
from graphdsl.tools.check.comparison import check
from graphdsl.tools.check.report import CheckReport
from graphdsl.tools.cost.data import CostData
from graphdsl.tools.cost.model import CostModel
from graphdsl.tools.images import read_labels, read_picture, write_picture
from graphdsl.tools.images import resize as resize_picture
from graphdsl.tools.quantize.quantizer import quantize
from graphdsl.tools.script import to_script
from graphdsl.tools.session.session import Session
from graphdsl.tools.viewing import view

__all__ = [
    "CheckReport",
    "CostData",
    "CostModel",
    "Session",
    "check",
    "feature_maps",
    "from_onnx",
    "from_torch",
    "include_onnx",
    "quantize",
    "read_labels",
    "read_picture",
    "resize_picture",
    "to_onnx",
    "to_script",
    "view",
    "write_picture",
]

NAMES = {name: globals()[name] for name in __all__}
