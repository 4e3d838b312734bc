"""Makes a quantised copy of a builder, out of ordinary operators."""

import fnmatch
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from graphdsl.builder import GraphBuilder, saved_from
from graphdsl.display.markup import plain_lines
from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.arguments import as_bool, as_integer, as_list
from graphdsl.graph.records import Source
from graphdsl.ir.shapes import estimate
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.ops.core.expression import Expression
from graphdsl.runtime.binding import as_buffer
from graphdsl.runtime.manifest import Saved
from graphdsl.runtime.state_dict import as_state_dict, listed, match_names, unchanged
from graphdsl.tools.quantize.calibration import (
    Range,
    as_samples,
    measure_ranges,
    relative_errors,
    run_each,
)
from graphdsl.tools.quantize.copying import NetworkCopy
from graphdsl.tools.quantize.products import Use, find_uses, kind_of
from graphdsl.tools.quantize.report import QuantizationReport
from graphdsl.tools.quantize.rounding import Rounded, by_block, by_channel

T = TypeVar("T")


class QuantizedBuilder(GraphBuilder):
    """A builder that `quantize` made."""

    report: QuantizationReport


def quantize(
    builder: GraphBuilder,
    bits: int = 8,
    calibration: Any = None,
    *,
    activations: bool | None = None,
    weights: Any = None,
    block_size: int = 32,
    exclude: str | Sequence[str] = (),
    progress: bool = True,
) -> QuantizedBuilder:
    """Return a copy of `builder` whose products, convolutions and tables have integer weights.

    With 8 `bits` each output channel has a scale, and with 4 each block of `block_size` inputs.
    `calibration` holds the inputs of some typical runs, on which the outputs' error is measured.
    With 8 bits they also give the ranges for quantising `activations`, unless that is False.

    `weights` gives values as `Model.bind` takes them, or as a list of such. Weights that match a
    pattern in `exclude`, such as "head.*", stay as they are. The copy's `report` has the errors,
    and `progress` shows that and a bar on standard error.
    """
    if not isinstance(builder, GraphBuilder):
        raise ArgumentTypeError(f"quantize takes a GraphBuilder, not {type(builder).__name__}")
    if as_integer(bits, "bits") not in (4, 8):
        raise ArgumentError(f"bits must be 8 or 4, not {bits}")
    if as_integer(block_size, "block_size", 8) % 8:
        raise ArgumentError(f"block_size must be a multiple of 8, not {block_size}")
    can_calibrate = calibration is not None and bits == 8
    activations = can_calibrate if activations is None else as_bool(activations, "activations")
    if activations and not can_calibrate:
        raise ArgumentError("quantising activations needs calibration inputs, and bits=8")

    saved = saved_from(builder)
    quantizer = _Quantizer(saved, weights, exclude, as_bool(progress, "progress"))
    samples = [] if calibration is None else as_samples(calibration, saved.network)
    rounded = quantizer.round_weights(bits, block_size)
    ranges: dict[Tensor, Range] = {}
    if samples:
        original = quantizer.copy(GraphBuilder(builder.device), {}, {})
        watched = {x: original[x] for x in quantizer.activations() if activations}
        runs = quantizer.tracked(samples, "Calibrating")
        ranges, expected = measure_ranges(original.builder, watched, runs)
    quantizer.copy(result := QuantizedBuilder(builder.device), rounded, ranges)
    errors = {}
    if samples:
        runs = quantizer.tracked(samples, "Measuring the error")
        errors = relative_errors(expected, run_each(result, runs))
    result.report = QuantizationReport(
        {x.name: y.error for x, y in rounded.items()},
        errors,
        len(ranges),
        sum(estimate(*x.buffer.shape) * x.buffer.dtype.itemsize for x in rounded),
        sum(x.codes.nbytes + x.scales.nbytes for x in rounded.values()),
    )
    if progress:
        print(plain_lines(result.report), file=sys.stderr)
    return result


class _Quantizer:
    def __init__(self, saved: Saved, weights: Any, exclude: Any, progress: bool) -> None:
        self._network, self._progress = saved.network, progress
        self._readers = _weight_readers(saved, weights)
        self._uses = _without(find_uses(saved.network), exclude)
        if not self._uses:
            raise ArgumentError(
                "there is nothing to quantise: no convolution, product or table has a float weight "
                "that is not excluded"
            )

    def tracked(self, items: Sequence[T], activity: str) -> Iterable[T]:
        from rich.console import Console
        from rich.progress import track

        console = Console(stderr=True)
        is_shown = self._progress and (console.is_terminal or console.is_jupyter)
        return track(items, activity, console=console, transient=True) if is_shown else items

    def activations(self) -> list[Tensor]:
        return [x.activation for x in self._uses if x.activation]

    def round_weights(self, bits: int, block_size: int) -> dict[Source, Rounded]:
        """Round each weight along the axes that suit its first product, or else as a table."""
        chosen: dict[Source, Use] = {}
        for use in sorted(self._uses, key=lambda x: x.depth_axis is None):
            chosen.setdefault(use.weight, use)
        if missing := [x.name for x in chosen if x not in self._readers and x.array is None]:
            raise ArgumentError(
                f"there is no value to quantise for {listed(missing)}: pass weights=, with a dict "
                "or the path of a file"
            )
        rounded = {}
        for weight, use in self.tracked(list(chosen.items()), "Rounding weights"):
            value = self._value(weight) if weight.array is None else weight.array
            assert value is not None
            if not np.isfinite(value).all():
                raise ArgumentError(f"{weight.name!r} holds NaN or an infinity, so exclude it")
            axis = use.depth_axis if bits == 4 else None
            is_filter = kind_of(use.declaration) == "convolution"
            if axis is not None and value.shape[axis] >= block_size and value.shape[axis] % 2 == 0:
                rounded[weight] = by_block(value, axis, block_size, is_filter)
            else:
                rounded[weight] = by_channel(value, use.channel_axis, is_filter)
        return rounded

    def copy(
        self,
        builder: GraphBuilder,
        rounded: Mapping[Source, Rounded],
        ranges: Mapping[Tensor, Range],
    ) -> NetworkCopy:
        """Declare the network on `builder`, with these weights and activations quantised."""
        copy, pairs = NetworkCopy(self._network, builder), dict[Tensor, Expression]()
        # Dequantised weights are float32, and rounding them to 16 bits would undo the format.
        wide = {x for use in self._uses if rounded for x in (use.declaration, *use.views)}
        activations = {(x.declaration, x.activation) for x in self._uses if x.activation in ranges}
        readers = {x.weight: x.declaration for x in self._uses}
        for declaration in self._network.declarations:
            subject = declaration.subject
            if isinstance(subject, Source) and subject in rounded:
                with copy.beside(declaration, readers[subject]):
                    names = (copy.unused(f"{subject.name}.{x}") for x in ("codes", "scales"))
                    copy[subject.buffer] = rounded[subject].declare(builder, *names)
            elif isinstance(subject, Source):
                copy.add_source(declaration, self._value(subject))
            elif declaration in wide and kind_of(declaration) == "cast":
                copy[next(iter(declaration.results.values()))] = copy[declaration.operands[0]]
            else:
                chosen = [x for x in declaration.operands if (declaration, x) in activations]
                with copy.beside(declaration):
                    pairs |= {
                        x: ranges[x].rounded(builder, copy[x]) for x in chosen if x not in pairs
                    }
                copy.add_operator(declaration, {x: pairs[x] for x in chosen}, declaration in wide)
        copy.finish()
        return copy

    def _value(self, source: Source) -> Array | None:
        return self._readers[source]() if source in self._readers else None


def _weight_readers(saved: Saved, weights: Any) -> dict[Source, Callable[[], Array]]:
    """Return a function that reads each weight which has a value. Files are read only then."""
    readers: dict[Source, Callable[[], Array]] = {
        x: partial(saved.weights.__getitem__, x) for x in saved.weights
    }
    sources = {x.name: x for x in saved.network.weights}

    def read(given: Mapping[str, Any], source: Source) -> Array:
        return as_buffer(source, given[source.name], copy="weight")

    parts = [] if weights is None else weights if isinstance(weights, list | tuple) else [weights]
    for given in map(as_state_dict, parts):
        match_names(given, sources, unchanged(given, saved.network.frozen, True), True)
        readers |= {x: partial(read, given, x) for name, x in sources.items() if name in given}
    return readers


def _without(uses: Iterable[Use], exclude: Any) -> list[Use]:
    """Leave out the uses whose weights match a pattern, each of which must match some."""
    kept = list(uses)
    names = dict.fromkeys(x.weight.name for x in kept)
    for pattern in [exclude] if isinstance(exclude, str) else as_list(exclude, "exclude"):
        if not isinstance(pattern, str):
            raise ArgumentTypeError(f"exclude holds names of weights, or patterns, not {pattern!r}")
        matched = {x for x in names if x == pattern or fnmatch.fnmatchcase(x, pattern)}
        if not matched:
            raise ArgumentError(f"exclude has {pattern!r}, which matches none of {listed(names)}")
        kept = [x for x in kept if x.weight.name not in matched]
    return kept
