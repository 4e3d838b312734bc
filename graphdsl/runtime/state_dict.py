"""Reads what `Model.bind` is given, a dict or a file, and matches its names with a model's."""

import difflib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.files import as_path, open_to_read, quote_start
from graphdsl.graph.records import Source
from graphdsl.ir.tensor import Array
from graphdsl.runtime.binding import as_buffer
from graphdsl.runtime.numpy_files import read_arrays

_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle")
_MOST_LISTED = 8


class UnmatchedNames(NamedTuple):
    """The result of `Model.bind`. The fields are named as in PyTorch's `load_state_dict`."""

    missing_keys: list[str]
    """The model's weights that were not given, and so keep their values."""
    unexpected_keys: list[str]
    """The given names that match none of the model's weights."""


def as_state_dict(weights: Any) -> Mapping[str, Any]:
    """Return a dict as it is, or the contents of the .npz or .safetensors file at a path."""
    if isinstance(weights, Mapping):
        return weights
    if not isinstance(weights, str | os.PathLike):
        advice = "; pass its .state_dict()" * hasattr(weights, "state_dict")
        raise ArgumentTypeError(
            "weights must be a dict by name, or the path of a .safetensors or .npz file, not "
            f"{type(weights).__name__}{advice}"
        )
    path = as_path(weights, "the weights' file")
    if path.suffix.lower() in _PICKLES:
        raise ArgumentError(
            f"{path} is named like a pickle, which graphdsl never opens. Use a .safetensors or "
            ".npz file, or bind the result of torch.load(path, weights_only=True)."
        )
    return read_arrays(path) if path.suffix.lower() == ".npz" else _SafetensorsFile(path)


def unchanged(given: Mapping[str, Any], frozen: Iterable[Source], strict: bool) -> list[str]:
    """Return the frozen weights that are given their own values. If `strict`, raise for others."""
    names = []
    for source in (x for x in frozen if x.name in given):
        assert source.array is not None
        if np.array_equal(as_buffer(source, given[source.name], copy=False), source.array, True):
            names.append(source.name)
        elif strict:
            raise ArgumentError(
                f"{source.name!r} cannot change, because its value decided a shape or an attribute "
                "when the model was imported. Import the model again with the new value."
            )
    return names


def match_names(
    given: Mapping[str, Any], names: Collection[str], settled: Collection[str], strict: bool
) -> UnmatchedNames:
    """Compare given names with a model's. Raise if none match, or if `strict` and some do not.

    Some entries of a state dict need no binding, and are not counted: those in `settled`, a batch
    normalisation's counter, and a further name of a tied weight that is bound by another.
    """
    matched = [name for name in (*names, *settled) if name in given]
    bound = {_identity(given, name) for name in matched}
    unexpected = [
        name
        for name in given
        if name not in names
        and str(name).rpartition(".")[2] != "num_batches_tracked"
        and _identity(given, name) not in bound
    ]
    unmatched = UnmatchedNames([name for name in names if name not in given], unexpected)
    if strict and unexpected:
        advice = _advice(given, unmatched) or " To bind the others anyway, pass strict=False."
        raise ArgumentError(
            f"the model has no weight {listed(unexpected)}; it has {listed(names) or 'none'}."
            f"{advice}"
        )
    if not strict and not matched and (given or names):
        if not given or not names:
            why = "the model has no weights" if given else "no weights were given"
        else:
            why = f"the model has none of these names.{_advice(given, unmatched)}"
        raise ArgumentError(f"nothing was bound: {why}")
    return unmatched


def listed(names: Collection[str]) -> str:
    """Quote the first few names, and count the rest."""
    rest = len(names) - _MOST_LISTED
    return ", ".join(map(repr, list(names)[:_MOST_LISTED])) + f" and {rest} more" * (rest > 0)


def _identity(given: Mapping[str, Any], name: str) -> str:
    """Return a key that is equal for the names of one tensor: in a file, or in PyTorch's memory."""
    if isinstance(given, _SafetensorsFile):
        return given.stored_names[name]
    tensor = given[name]
    if str(getattr(tensor, "layout", None)) == "torch.strided" and tensor.data_ptr():
        return str((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype))
    return name


def _advice(given: Mapping[str, Any], unmatched: UnmatchedNames) -> str:
    """Guess why names do not match: a whole checkpoint, a prefix, or a slip in the spelling."""
    missing, unexpected = unmatched
    if not isinstance(given, _SafetensorsFile):
        for name in (x for x in unexpected if isinstance(given[x], Mapping)):
            return f" The entry {name!r} is itself a dict; if it is the state dict, bind that."
    if not missing or not unexpected:
        return ""
    pairs = (
        f"to {x!r} is {difflib.get_close_matches(str(x), missing, n=1, cutoff=0)[0]!r}"
        for x in unexpected[:3]
    )
    advice = f" Of the weights that were not given, the nearest {', and '.join(pairs)}."
    if prefix := _extra_prefix(list(map(str, unexpected)), missing):
        advice += (
            f" The given names have the prefix {prefix!r}: take it off with str.removeprefix, or "
            f"declare the weights inside builder.scope({prefix[:-1]!r})."
        )
    elif prefix := _extra_prefix(missing, list(map(str, unexpected))):
        advice += f" The model's names have the prefix {prefix!r}, which the given ones lack."
    return advice


def _extra_prefix(longer: list[str], shorter: list[str]) -> str:
    """Return scopes, like "module.", that turn most of `shorter` into names in `longer`, or ""."""
    candidates = {x.removesuffix(shorter[0]) for x in longer if x.endswith(f".{shorter[0]}")}
    known = set(longer)
    fitting = (x for x in candidates if 2 * sum(x + y in known for y in shorter) > len(shorter))
    return min(fitting, default="")


class _SafetensorsFile(Mapping[str, Array]):
    """Reads each tensor only when it is asked for, so that the whole file is never in memory."""

    def __init__(self, path: Path) -> None:
        import ml_dtypes  # noqa: F401 (It teaches NumPy the name "bfloat16".)
        from safetensors import SafetensorError, safe_open

        with open_to_read(path) as file:
            start = file.read(64)
        self._path = path
        try:
            # The pages of a mapped file would stay resident beside the weights that came from them.
            self._file = cast(Any, safe_open)(path, "numpy", backend="pread")
        except (SafetensorError, OSError) as error:
            raise ArgumentError(
                f"{path} is damaged, cut short or not a .safetensors file ({error}): "
                f"{quote_start(start)}"
            ) from None
        stored = {name: name for name in self._file.keys()}  # noqa: SIM118 (It is no dict.)
        # `save_model` stores a tied weight once, and maps its other names to that in the metadata.
        metadata = self._file.metadata() or {}
        self.stored_names: dict[str, str] = {
            name: x for name, x in metadata.items() if x in stored
        } | stored

    def __getitem__(self, name: str) -> Array:
        stored = self.stored_names[name]
        try:
            return np.asarray(self._file.get_tensor(stored))
        except MemoryError:
            raise
        except Exception:  # The library passes on whatever NumPy raises for a type that it lacks.
            kind = self._file.get_slice(stored).get_dtype()
            raise ArgumentTypeError(
                f"{name!r} in {self._path} is {kind}, which is not read"
            ) from None

    def __contains__(self, name: object) -> bool:
        return name in self.stored_names

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored_names)

    def __len__(self) -> int:
        return len(self.stored_names)
