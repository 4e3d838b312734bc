"""Lines of NumPy code, in the names that `oracle.py` gives."""

import numpy as np

from graphdsl.numpy_api.ufuncs import UFUNCS

_ON_BITS = {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_count", "invert"}
_SHIFTS = {"left_shift", "right_shift"}


def _lines(text):
    return [line.strip() for line in text.splitlines() if line.strip()]


def _ufunc_lines():
    for name in sorted(UFUNCS.keys() - {"matmul", "power", "signbit"} - _SHIFTS):
        is_unary = getattr(np, name).nin == 1
        # NumPy's reciprocal of the integer 0 depends on the processor.
        operands = ["i | 1" if name == "reciprocal" else "i" if is_unary else "i, j"]
        if name in ("ceil", "floor", "trunc"):
            operands = []
        if name not in _ON_BITS:
            operands.append("f" if is_unary else "f, g")
        yield from (f"np.{name}({each})" for each in operands)


ANY_SIZE = [
    *_ufunc_lines(),
    *_lines("""
    np.power(f, g), np.power(i, n), np.power(2, x), np.left_shift(i, n), np.right_shift(u, n)
    np.signbit(f), np.signbit(i), np.matmul(x, q), np.matmul(b, c.T)
    np.add(b, c), np.multiply(b, c), np.abs(b), np.maximum(b, c), np.multiply(b, 2), ~b
    np.hypot(x * 1e30, y * 1e30) / 1e30, np.hypot(h, h), np.logaddexp(x * 100, y * 100)
    np.exp(h), np.log2(abs(h)), np.add(u, u, dtype="int32"), np.sqrt(u, dtype="float32")
    np.subtract.outer(w, v), np.maximum.outer([0, 1], j)
    np.float32(2) * x, np.float32([2]) - x, np.int32([3]) // i, np.float32([0]) < x, +x
    np.minimum(i, i.shape[0] - 1), np.divide(i.shape[1], x), x / np.sqrt(np.array(x.size, like=x))
    x[: np.int64(2) * x.shape[1]], np.ones(np.minimum(x.shape[0], np.int64(2)), like=x)
    np.add.reduce(u, 1, "int32", where=b, initial=1), np.maximum.reduce(x, initial=0)
    *divmod(i, 4), *divmod(-7, x)
    np.add.reduce(i, axes), np.multiply.reduce(x), np.logaddexp.reduce(x, axis, keepdims=keep)
    np.maximum.reduce(f, axis), np.minimum.reduce(i), np.logical_or.reduce(i, axis)
    np.logical_and.reduce(b), np.add.accumulate(i, axis), np.multiply.accumulate(x)
    np.where(b, x, 0), np.where(x > 0, 1.0, -1.0), np.where(b, 1, 0), np.where(f, h, 2)
    np.where(np.array([[[True]], [[False]]]), m, -np.inf), np.where(b, b, False)
    np.select([x > 1, x > 0], [y, m], -1), np.select([b], [1])
    np.clip(f, -1, 1), np.clip(x, None, y), x.clip(0), i.clip(max=2), np.clip(i, 0, i.shape[1] - 1)
    np.clip(np.float32([0.5]), v, None), np.clip(x, 1, -1)
    np.round(f), np.around(x * 100, k), np.round(i * 5, -1), i.round(2), np.fix(f)
    np.nan_to_num(f), np.nan_to_num(f, nan=1, posinf=2, neginf=-3), np.nan_to_num(i)
    np.isposinf(f), np.isneginf(f), np.isclose(f, g, 0.3, 0.1, keep), np.isclose(i, j)
    np.allclose(x, x + 1e-9), np.allclose(x, y), np.isin(i, [1, -2], invert=keep), np.isin(i, j)
    np.sinc(f), np.polyval([1, -2, 0.5], x), np.polyval([2, 1], i)
    np.astype(i, "int8"), np.copy(x), x.copy(), np.real(x), np.imag(x), x.real, i.imag, x.conj()

    np.sum(x, axes, keepdims=keep), i.sum(axes), u.sum(axis), b.sum(axes), h.sum(axis)
    np.sum(i * 2**27 + 2**30), np.sum(u, dtype="uint8"), np.sum(x, axis, "float64").astype("f")
    np.sum(f, axes, where=b, initial=3), np.prod(x, axes, where=c), i.prod(axis, keepdims=keep)
    np.max(f, axes, keepdims=keep), np.amax(i, axis), b.max(axes)
    np.min(f, axes, keepdims=keep), np.amin(u, axis), np.ptp(x, axes, keepdims=keep)
    x.max(axes, initial=0.5), i.min(axes, initial=3, where=b), b.max(axis, initial=False, where=c)
    np.argmax(f, axis, keepdims=keep), np.argmin(f, axis), i.argmax(), b.argmin(keepdims=keep)
    np.sort(f, axis), np.argsort(f, axis, "stable"), np.sort(b), i.argsort(axis, stable=True)
    np.any(f, axes, keepdims=keep), np.all(i, axes), b.any(axis, where=c), b.all(where=c)
    np.count_nonzero(f, axes, keepdims=keep)
    np.mean(f, axes, keepdims=keep), i.mean(axes), u.mean(), b.mean(axis), h.mean(axis)
    np.mean(x, axes, where=b), np.mean(x, axis, dtype="float64")
    np.var(x, axes, ddof=n, keepdims=keep), np.std(f, axes), i.var(axis), u.std(ddof=1)
    x.std(axis, ddof=0.5), np.var(x, axes, correction=1, where=b), h.var(axis)
    np.var(x, axis, mean=y.mean(axis, keepdims=True))
    np.average(x, axes, keepdims=keep), *np.average(i, axis, abs(y), True)
    np.average(x, 1, abs(w)), np.average(x, (2, 1), abs(m).T, keepdims=keep)
    np.nansum(f, axes, keepdims=keep), np.nanprod(f, axis), np.nanmean(f, axes), np.nansum(i)
    np.nanvar(f.clip(-9, 9), axes, ddof=n), np.nanstd(f.clip(-9, 9), axis, keepdims=keep)
    np.nanmax(f, axes, keepdims=keep), np.nanmin(f, axis), np.nanmax(i)
    np.cumsum(f, axis), i.cumsum(), b.cumsum(axis), np.cumprod(x, axis), u.cumprod(0, "uint8")

    np.reshape(x, (x.shape[0], x.size // x.shape[0])), np.reshape(m, -1, order="F"), x.ravel()
    np.ravel(s), i.flatten("F"), np.transpose(x, (axis, other, 3 - axis % 3 - other % 3))
    x.T, x.mT, v.T, np.matrix_transpose(x), np.linalg.matrix_transpose(m), np.permute_dims(x)
    np.swapaxes(x, axis, other), np.moveaxis(x, axis, other), np.moveaxis(x, [0, 1], [axis, other])
    np.expand_dims(x, axis), np.expand_dims(m, (0, -1)), x[:, None].squeeze(1)
    np.squeeze(x, axis)
    np.atleast_1d(s), *np.atleast_2d(s, v, x), *np.atleast_3d(s, v, m, x)
    np.broadcast_to(v, x.shape), np.broadcast_to(s, 3), *np.broadcast_arrays(w[:, None], v, s)
    *np.meshgrid(v, w, [1, 2]), *np.meshgrid(v, w, indexing="ij", sparse=keep), *np.meshgrid(v)
    np.flip(x, axes), np.flipud(x), np.fliplr(x), np.rot90(x, k, (axis, other))
    np.tril(f, k), np.triu(b, k), np.tril(v)
    np.diagonal(f, k, axis, other), np.linalg.diagonal(b, offset=k), np.diag(j, k), np.diag(v, k)
    np.trace(i, k, axis, other), np.linalg.trace(x), q.trace()
    x.view("int32"), i.view("uint8")

    np.concatenate([x, y, x], axis), np.concat((x, v), axis=None), np.append(x, [1.0, 2.0])
    np.concatenate([np.zeros(2, "f"), v]), np.concatenate([u, u], dtype="int32"), np.append(m, m, 0)
    np.stack([x, y], axis), np.stack([s, s]), np.vstack([m, v]), np.hstack([v, s, w])
    np.hstack([x, y]), np.dstack([m, m]), np.dstack([v, v]), np.column_stack([w, m])
    np.block([[m, m], [q, q]]), np.block([v, 1.0]), np.block([[v], [m]]), np.block([x, y])
    np.insert(x, k, 2.0, axis), np.insert(v, 1, w), np.insert(m, 0, w, 1)
    np.split(x, 2, axis)
    *np.split(x, [1, k], axis), *np.array_split(x, n + 1, axis)
    *np.vsplit(x, [1]), *np.hsplit(x, [2]), *np.hsplit(v, [2]), *np.dsplit(x, 1)
    np.tile(x, n), np.tile(v, (2, n)), np.repeat(x, n, axis), j.repeat(2), np.repeat(s, 3)
    np.roll(x, k, axis), np.roll(x, k), np.roll(x, (k, n), (axis, other)), np.roll(m, 1, (0, 0))
    np.pad(x, n), np.pad(u, (1, n), constant_values=7), np.pad(b, 1, constant_values=True)
    np.pad(m, [(1, 2), (n, 0)], constant_values=[(1, 2), (3, -np.inf)])
    np.pad(x, [(0, 1), (n, 2), (4, 0)], "edge"), np.pad(x, 3, "symmetric"), np.pad(x, 4, "wrap")
    np.pad(v, (0, -v.shape[0] % 4)), np.pad(m, [(v.shape[0], 0), (0, 0)])
    np.pad(m, (1, n + 1), "maximum"), np.pad(j, 1, "minimum"), np.pad(m, 2, "mean")

    np.take(x, [0, -1], axis), v.take(j, mode="wrap"), np.take(x, j, axis, mode="clip"), v.take(0)
    np.take(v, k)
    np.take_along_axis(x, y.argmax(axis, keepdims=True), axis), np.take_along_axis(v, j[0] % 1, 0)
    np.take_along_axis(x[:1], i % x.shape[2], 2), np.take_along_axis(x, j[None] % x.shape[2], 2)
    np.choose(i % 3, [x, v, 0.5]), j.choose([x, y], mode="wrap"), np.choose(b, [x, y])
    np.choose(i, [x, y], mode="clip")
    np.unravel_index(x.argmax(), x.shape)

    np.dot(x, q), np.dot(x, v), np.dot(v, v), np.dot(s, m), x.dot(y.mT), np.dot(b, c.T)
    np.dot(np.ones((2, 1), "f"), v[None]), np.inner(x, m), np.inner(s, v), np.vdot(i, i)
    np.outer(m, v), np.linalg.outer(v, w), np.linalg.matmul(m, q), np.kron(m, x), np.kron(j, j[0])
    np.tensordot(x, m), np.tensordot(v, w, 0), np.linalg.tensordot(x, y, axes=(axis, axis))
    np.tensordot(x, y, ([axis, other], [axis, other]))
    np.vecdot(x, y, axis=axis), np.linalg.vecdot(i, j), np.vecdot(b, c)
    np.einsum("abc,bc->ac", x, m), np.einsum("ii", q), np.einsum("...c,cd", x, q, optimize=True)
    np.einsum(x, [0, 1, 2], m, [1, 2], [2, 0]), np.einsum(x, [..., 30], v, [30])
    np.einsum("abc,abc->ab", x[:1], y), np.einsum("abc,bc->a", b, c)
    np.einsum("abc,abc->", u, u, dtype="int32")
    np.linalg.multi_dot([w, m, q]), np.linalg.matrix_power(q, n), np.linalg.matrix_power(q, 5)
    np.cross(np.stack([m, m * m, -m], -1), [1, 2, 3.0])
    np.linalg.cross(np.stack([w, w * w, -w]), np.stack([w + 1, w, w]), axis=0)
    np.linalg.norm(x), np.linalg.norm(i, axis=axis, keepdims=keep), np.linalg.norm(m, "fro")
    np.linalg.norm(x, n, axis), np.linalg.norm(x, -1, axis), np.linalg.norm(v, 0.5)
    np.linalg.norm(f, np.inf, -1), np.linalg.norm(x, -np.inf, axis, keep)
    np.linalg.norm(x, -1, (axis, other), keep), np.linalg.norm(x, -np.inf, (axis, other))
    np.linalg.vector_norm(x, axis=axes, ord=3, keepdims=keep), np.linalg.matrix_norm(x)

    np.diff(u, prepend=0), np.dot(u, 100), np.append(u, 1), np.einsum("...,->...", u, 100)
    np.pad(b, 1, "mean"), np.linalg.norm(m[:, :0], 1), m.reshape(m.shape[::-1], order="F")
    i.astype("float32", copy=False), u.astype("int64", casting="safe")
    np.diff(x, n, axis), np.diff(b), np.diff(u, axis=axis), np.diff(x, prepend=0, append=y)
    np.gradient(x, 0.5, axis=axis), *np.gradient(j, 2, 3)
    np.trapezoid(x, dx=0.5, axis=axis), np.trapezoid(x, w, axis=1), np.trapezoid(i, y)
    windows(x, 2, axis), windows(m, (1, 2))
    np.convolve(v, w), np.convolve(v, w, "same"), np.convolve(v, w, "valid")
    np.correlate(v, w), np.correlate(v, w, "same"), np.correlate(v, w, "full")
    np.convolve(f[0, 0], g[0, :, 0]), np.convolve(j[0], [1, 2, 1], "same")
    np.searchsorted(np.float32([-1, 0, 0, 1, np.nan]), f), abs(v).cumsum().searchsorted(f, "right")
    np.digitize(f, [-1, 0, 1], keep), np.digitize(f, [1, 0, -1], keep)
    np.interp(f, [-1, 0, 2], [3, 1, 5]), np.interp(x, abs(v).cumsum(), v, -5, 5)

    *np.nonzero(b), *v.nonzero(), *np.where(j), np.flatnonzero(f), np.argwhere(i), np.argwhere(s)
    np.compress(w > 0, x, 1), m.compress(v > 0), np.extract(b, x), np.extract(v > 0, v)
    x[b], x[:, c], x[..., v > 0], x[s > 0], x[0, w > 0, -1], np.delete(m, w > 0, 0)
    np.unique(i), *np.unique(f, True, True, True), *np.unique(b, return_counts=True, axis=axis)
    *np.unique(abs(f[..., :1]), True, True, True, 1), np.unique(f, equal_nan=False)
    *np.unique_all(f), *np.unique_counts(u), *np.unique_inverse(j), np.sort(np.unique_values(b))
    np.union1d(i, j), np.intersect1d(f, g), np.setxor1d(f, g[0]), np.setdiff1d(i, j)
    np.bincount(u.ravel(), minlength=n), np.bincount(abs(j).ravel(), m.ravel()).astype("f4")
    np.repeat(x, c.sum(1), 1), np.repeat(v, c.sum()), np.delete(u, abs(i[0, :, 0]) % 2)

    np.zeros_like(x), np.ones_like(b), np.full_like(i, 2.7), np.zeros_like(x, "int8", shape=(2,))
    np.full_like(x, s), np.empty_like(x).astype(bool) & False, np.full_like(i, i.shape[1])
    np.ones(x.shape, like=x), np.full(m.shape, 2, like=m), np.full((2, 1), 0.5, like=m)
    np.zeros((2, 3), like=x), np.empty(0, like=x), np.identity(v.shape[0], like=v)
    np.eye(*m.shape, k, like=m), np.tri(*m.shape, k, bool, like=m)
    np.arange(w.shape[0], like=w), np.arange(v.shape[0], k, -2, like=v)
    np.arange(0, 1, 0.3, like=v)
    np.asarray(x, like=x), np.array([s, s * 2], like=s), np.array([1.0], like=s)
    np.asanyarray(i, "float32", like=i), np.ascontiguousarray(x.T, like=x)
    np.linspace(s, 3, n, keep), np.linspace(v, m, 4, axis=axis), np.linspace(0, s, w.shape[0])
    """),
]

KNOWN_SIZES = _lines("""
    np.squeeze(x), np.repeat(x, np.arange(x.shape[axis]), axis), np.stack(x, 1), np.concatenate(x)
    np.delete(x, [0, -1], axis), np.delete(v, slice(1, None, 2))
    np.pad(x, [(0, 1), (n, 2), (7, 0)], "reflect")
    np.cov(m), np.cov(v, v * v, bias=keep), np.cov(q, q * q, False, ddof=n)
    np.corrcoef(q), np.corrcoef(v, v * v)
    *x, sum(v), x / len(x), x * x.itemsize, x * x.nbytes
    x * np.size(x, axis) * np.ndim(x) * np.shape(x)[0], i.astype(np.result_type(u, i, 1, "int8"))
    x * np.iscomplexobj(x)
""")

NEWER = {
    "unstack": "np.unstack(x[None], axis=0)",
    "cumulative_sum": "np.cumulative_sum(i, axis=axis, include_initial=keep)",
    "cumulative_prod": "np.cumulative_prod(v, include_initial=True)",
    "matvec": "np.matvec(x, v)",
    "vecmat": "np.vecmat(w, x)",
}
"""Lines for the functions that came after NumPy 2.0."""
ANY_SIZE += [line for name, line in NEWER.items() if hasattr(np, name)]
if np.lib.NumpyVersion(np.__version__) >= "2.1.0":  # Since then these keep an integer's type.
    ANY_SIZE.append("np.ceil(i), np.floor(i), np.trunc(i), np.clip(u, -5, 300)")
