"""The windowed operators from their textbook definitions, in float64."""

import numpy as np


def _or_default(values, default, rank):
    return np.array(list(values) or [default] * rank)


def _geometry(rank, strides, dilations, start_padding, end_padding):
    given = [(strides, 1), (dilations, 1), (start_padding, 0), (end_padding, 0)]
    return [_or_default(values, default, rank) for values, default in given]


def _inside(place, shape):
    return all(0 <= index < size for index, size in zip(place, shape, strict=True))


def _sliding(picture, window, **geometry):
    """The result's size, and for each of its positions the (tap, pixel) pairs inside the input."""
    stride, dilation, before, after = _geometry(len(window), **geometry)
    size = (picture + before + after - (np.array(window) - 1) * dilation - 1) // stride + 1
    seen = {}
    for at in np.ndindex(*size):
        pairs = [(tap, tuple(at * stride + tap * dilation - before)) for tap in np.ndindex(*window)]
        seen[at] = [(tap, pixel) for tap, pixel in pairs if _inside(pixel, picture)]
    return tuple(size), seen


def convolve(x, w, strides=(), dilations=(), start_padding=(), end_padding=(), group_count=1):
    size, seen = _sliding(
        x.shape[2:],
        w.shape[2:],
        strides=strides,
        dilations=dilations,
        start_padding=start_padding,
        end_padding=end_padding,
    )
    result = np.zeros((len(x), len(w), *size))
    parts = (np.split(result, group_count, 1), np.split(x, group_count, 1))
    for sums, image, taps in zip(*parts, np.split(w.astype(np.float64), group_count), strict=True):
        for at, pairs in seen.items():
            for tap, pixel in pairs:
                sums[..., *at] += image[..., *pixel] @ taps[..., *tap].T
    return result


def convolve_transposed(
    x,
    w,
    strides=(),
    dilations=(),
    start_padding=(),
    end_padding=(),
    output_padding=(),
    group_count=1,
    output_sizes=(),
):
    """Each input pixel adds a scaled copy of the filter to the result."""
    picture, window = np.array(x.shape[2:]), np.array(w.shape[2:])
    stride, dilation, before, after = _geometry(
        len(window), strides, dilations, start_padding, end_padding
    )
    size = (picture - 1) * stride + (window - 1) * dilation + 1 - before - after
    size = output_sizes[2:] or size + _or_default(output_padding, 0, len(window))
    result = np.zeros((len(x), w.shape[1] * group_count, *size))
    parts = (np.split(result, group_count, 1), np.split(x, group_count, 1))
    for sums, image, taps in zip(*parts, np.split(w.astype(np.float64), group_count), strict=True):
        for pixel in np.ndindex(*picture):
            for tap in np.ndindex(*window):
                if _inside(at := pixel * stride + tap * dilation - before, size):
                    sums[..., *at] += image[..., *pixel] @ taps[..., *tap]
    return result


def max_pool(x, window_sizes, strides=(), start_padding=(), end_padding=(), dilations=()):
    """The values, and their offsets in the flattened input."""
    size, seen = _sliding(
        x.shape[2:],
        window_sizes,
        strides=strides,
        dilations=dilations,
        start_padding=start_padding,
        end_padding=end_padding,
    )
    offsets = np.arange(x.size).reshape(x.shape)
    indices = np.zeros((*x.shape[:2], *size), np.uint32)
    for plane in np.ndindex(*x.shape[:2]):
        for at, pairs in seen.items():
            candidates = [offsets[*plane, *pixel] for _, pixel in pairs]
            indices[*plane, *at] = candidates[np.argmax(x.ravel()[candidates])]
    return x.ravel()[indices], indices


def average_pool(x, strides, window_sizes, start_padding=(), end_padding=(), include_padding=False):
    size, seen = _sliding(
        x.shape[2:],
        window_sizes,
        strides=strides,
        dilations=(),
        start_padding=start_padding,
        end_padding=end_padding,
    )
    result = np.zeros((*x.shape[:2], *size))
    for at, pairs in seen.items():
        total = sum(x[..., *pixel].astype(np.float64) for _, pixel in pairs)
        result[..., *at] = total / (np.prod(window_sizes) if include_padding else len(pairs))
    return result


def normalize(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def softmax(x, axis=-1):
    shares = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    return shares / shares.sum(axis, keepdims=True)
