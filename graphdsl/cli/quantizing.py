"""Quantises a model for `graphdsl convert`, calibrating it on the files of the command line."""

from collections.abc import Sequence
from dataclasses import replace

from graphdsl.builder import saved_from
from graphdsl.cli import feeds
from graphdsl.cli.options import PictureOptions
from graphdsl.runtime.model import Model, compile_saved, saved_of
from graphdsl.tools.quantize.copying import builder_from
from graphdsl.tools.quantize.quantizer import quantize
from graphdsl.tools.quantize.report import QuantizationReport


def quantized(
    model: Model, bits: int, exclude: Sequence[str], files: Sequence[str], pictures: PictureOptions
) -> tuple[Model, QuantizationReport]:
    """Return a quantised model with the same precision and profiles, and the errors in it."""
    runs = feeds.each_run(model, files) if files else []
    samples = [feeds.read_feed(model, each, pictures) for each in runs]
    saved = saved_of(model)
    builder = quantize(builder_from(saved, "cpu"), bits, samples or None, exclude=exclude)
    copy = saved_from(builder)
    saved = replace(saved, network=copy.network, weights=copy.weights, tuning={})
    return compile_saved(saved, model.device), builder.report
