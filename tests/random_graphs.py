"""Seeded networks that mix operators at awkward sizes, to set fusion against the reference."""

import random

import numpy as np

import graphdsl as dml

CHANNELS = (1, 2, 3, 4, 8, 9, 16, 17, 24)


def declare_random_network(builder, seed, *, symbolic=False, blocks=False, wasteful=False):
    """Declare a network on `builder`, and return an input for it.

    With `blocks`, most steps are several contractions, which a GPU may fuse with one another.
    With `wasteful`, most are contractions of a rectified input, or ones that are only partly read.
    """
    return _Maker(builder, seed).declare(symbolic, blocks, wasteful)


class _Maker:
    def __init__(self, builder, seed):
        self.builder, self.dice, self.rng = (
            builder,
            random.Random(seed),
            np.random.default_rng(seed),
        )
        self.values = []

    def declare(self, symbolic, blocks, wasteful):
        dice = self.dice
        shape = [
            dice.randint(1, 3),
            dice.choice(CHANNELS),
            dice.randint(5, 19),
            dice.randint(5, 23),
        ]
        data = self.rng.standard_normal(shape, np.float32)
        declared = ["N", shape[1], "H", "W"] if symbolic else shape
        self.sizes = dict(zip("NHW", (shape[0], *shape[2:]), strict=True))
        self.values.append(self.builder.input("x", declared))
        steps = [x for name, x in vars(_Maker).items() if name.startswith("step_")]
        steps += [_Maker.step_convolution] * 3
        steps += [x for name, x in vars(_Maker).items() if name.startswith("block_")] * 6 * blocks
        steps += [_Maker.rectified, _Maker.partly_read] * 20 * wasteful
        for _ in range(dice.randint(3, 8)):
            source = self.values[-1] if dice.random() < 0.8 else dice.choice(self.values)
            if min(self.picture(source)) >= 5 and np.prod(self.known(source)) < 40_000:
                self.values.append(dice.choice(steps)(self, source))
        self.builder.output("last", self.values[-1])
        self.builder.output("other", dice.choice(self.values))
        return data

    def known(self, x):
        return [eval(str(size), dict(self.sizes)) for size in x.shape]

    def picture(self, x):
        return self.known(x)[2:]

    def weight(self, *shape, scale=1.0):
        values = self.rng.standard_normal(shape, np.float32) * np.float32(scale)
        return self.builder.weight(f"w{len(self.builder.weights)}", values)

    def pair(self, *choices):
        return [self.dice.choice(choices), self.dice.choice(choices)]

    def step_convolution(self, x):
        dice, channels = self.dice, x.shape[1]
        groups = dice.choice([1, 1, 1, channels, 2 if channels % 2 == 0 else 1])
        outputs = groups * (dice.choice([1, 1, 2]) if groups > 2 else dice.choice(CHANNELS))
        window = dice.choice([[1, 1], [3, 3], self.pair(1, 2, 3)])
        backward = dice.random() < 0.25
        ends = [channels, outputs // groups] if backward else [outputs, channels // groups]
        return dml.convolution(
            x,
            self.weight(*ends, *window, scale=(channels // groups * window[0] * window[1]) ** -0.5),
            self.weight(outputs),
            direction=dml.ConvolutionDirection.BACKWARD
            if backward
            else dml.ConvolutionDirection.FORWARD,
            strides=self.pair(1, 1, 2, 3),
            dilations=self.pair(1, 1, 2),
            start_padding=self.pair(0, 1, 2),
            end_padding=self.pair(0, 1),
            group_count=groups,
        )

    def padded_convolution(self, x, outputs, window, groups=1, **options):
        filter = self.weight(
            outputs,
            x.shape[1] // groups,
            *window,
            scale=(x.shape[1] // groups * np.prod(window)) ** -0.5,
        )
        before, after = [size // 2 for size in window], [(size - 1) // 2 for size in window]
        options |= {"start_padding": before, "end_padding": after, "group_count": groups}
        return dml.convolution(x, filter, self.weight(outputs), **options)

    def follow(self, x):
        """`x`, or a step that may be fused after it. Later steps may then read `x` too."""
        self.values.append(x)
        steps = [_Maker.step_activation, _Maker.step_diamond, _Maker.step_residual]
        steps += [_Maker.step_padding, _Maker.step_slice, _Maker.step_shuffle, lambda _, x: x]
        return self.dice.choice(steps)(self, x) if min(self.picture(x)) >= 5 else x

    def block_siblings(self, x):
        widths, strides = self.dice.choice([(8, 16, 24), (1, 3, 9)]), self.pair(1, 1, 2)
        siblings = [
            self.padded_convolution(x, self.dice.choice(widths), window, strides=strides)
            for window in self.dice.choices([[1, 1], [3, 3], [1, 3], [5, 4]], k=3)
        ]
        self.values += siblings
        return dml.join([self.step_activation(y) for y in siblings], 1)

    def block_gated(self, x):
        outputs, window = self.dice.choice(CHANNELS), self.pair(1, 1, 3)
        gate, up = (self.padded_convolution(x, outputs, window) for _ in range(2))
        self.values.append(gate)
        return self.step_activation(gate) * up

    def block_depthwise(self, x):
        window, strides = (
            self.pair(*self.dice.choice([(3,), (2, 3), (1, 5, 7)])),
            self.pair(1, 1, 2),
        )
        return self.padded_convolution(x, x.shape[1], window, x.shape[1], strides=strides)

    def block_expansion(self, x):
        expanded = self.padded_convolution(x, self.dice.choice(CHANNELS), self.pair(1, 1, 1, 3))
        return self.block_depthwise(self.follow(expanded))

    def block_separable(self, x):
        filtered = self.follow(self.block_depthwise(x))
        return self.padded_convolution(filtered, self.dice.choice(CHANNELS), [1, 1])

    def rectified(self, x):
        wide = self.padded_convolution(x, self.dice.choice([24, 64, 70]), [1, 1])
        window, outputs = self.dice.choice([[1, 1], [3, 3]]), self.dice.choice([17, 32])
        return self.follow(self.padded_convolution(dml.activation_relu(wide), outputs, window))

    def partly_read(self, x):
        y = self.step_convolution(x)
        return y[:, y.shape[1] // 3 :, 1:, : y.shape[3] * 3 // 4] if min(self.picture(y)) > 4 else y

    def step_matmul(self, x):
        y = x.transpose(0, 2, 3, 1) @ self.weight(x.shape[1], self.dice.choice(CHANNELS), scale=0.3)
        return y.transpose(0, 3, 1, 2)

    def step_attention(self, x):
        return dml.activation_soft_max(x @ x.transpose(0, 1, 3, 2) * 0.05) @ x

    def step_activation(self, x):
        return self.dice.choice(
            [dml.activation_leaky_relu, dml.activation_tanh, dml.activation_elu]
        )(x)

    def step_diamond(self, x):
        return x * dml.activation_sigmoid(x) + self.weight(x.shape[1], 1, 1)

    def step_residual(self, x):
        return x + self.dice.choice([y for y in self.values if y.shape == x.shape]) * 0.5

    def step_stencil(self, x):
        return x[:, :, 1:] - x[:, :, :-1]

    def step_normalization(self, x):
        axes = self.dice.choice([[2, 3], [2, 3], [0, 2, 3], [1, 2, 3], [3], [2]])
        scale, bias = self.weight(x.shape[1]), self.weight(x.shape[1])
        return dml.mean_variance_normalization(x, scale, bias, axes, True, 0.1)

    def step_softmax(self, x):
        return dml.activation_soft_max(x, self.dice.randint(1, 3)) * 4

    def step_gate(self, x):
        return x * dml.activation_sigmoid(dml.average_pooling(x, [1, 1], x.shape[2:]))

    def step_pooling(self, x):
        window, strides, padding = self.pair(2, 3), self.pair(1, 2), self.pair(0, 1)
        if self.dice.random() < 0.5:
            return dml.max_pooling(x, window, strides, padding, padding).values
        return dml.average_pooling(x, strides, window, padding, padding, self.dice.random() < 0.5)

    def step_padding(self, x):
        mode = self.dice.choice(list(dml.PaddingMode))
        return dml.padding(x, mode, 0.5, [0, 0, *self.pair(0, 1, 3)], [0, 0, *self.pair(0, 2)])

    def step_slice(self, x):
        cuts = [
            slice(None),
            slice(1, -1),
            slice(None, None, 2),
            slice(None, None, -1),
            slice(1, None, 3),
        ]
        channels = self.dice.choice(cuts if x.shape[1] > 2 else cuts[:1])
        return x[:, channels, *self.pair(*cuts)]

    def step_join(self, x):
        axis = self.dice.choice([0, 1, 1, 3])
        fits = [
            y for y in self.values if all(y.shape[i] == x.shape[i] for i in {0, 1, 2, 3} - {axis})
        ]
        return dml.join([x, self.dice.choice(fits), -x][: self.dice.randint(2, 3)], axis)

    def step_shuffle(self, x):
        n, c, h, w = x.shape
        if c % 4:
            return x.transpose(0, 1, 3, 2)
        blocks = x.reshape(n, c // 4, 2, 2, h, w).transpose(0, 1, 4, 2, 5, 3)
        return blocks.reshape(n, c // 4, 2 * h, 2 * w)

    def step_reshape(self, x):
        n, c, h, w = x.shape
        return x.reshape(n, c, w, h)

    def places(self, *shape, below):
        values = self.rng.integers(-below, below, shape)
        return self.builder.weight(f"w{len(self.builder.weights)}", values)

    def step_take(self, x):
        axis = self.dice.randint(1, 3)
        count = self.dice.choice([1, 5, 8, 11])
        return dml.take(x, self.places(count, below=self.known(x)[axis]), axis)

    def step_gather_elements(self, x):
        axis = self.dice.randint(2, 3)
        places = self.places(*[1] * axis, 7, *[1] * (3 - axis), below=5)
        places = dml.broadcast_to(places, [*x.shape[:axis], 7, *x.shape[axis + 1 :]])
        return dml.gather_elements(x, places, axis)

    def step_scatter(self, x):
        places = dml.broadcast_to(self.places(4, 1, below=5), [*x.shape[:2], 4, x.shape[3]])
        return dml.scatter_elements(x, places, x[:, :, 1:5], 2, self.dice.choice(["none", "add"]))

    def step_running_sum(self, x):
        return dml.cumulative_summation(x, self.dice.randint(0, 3)) * 0.3

    def step_resample(self, x):
        mode = self.dice.choice(
            [dml.InterpolationMode.NEAREST_NEIGHBOR, dml.InterpolationMode.LINEAR]
        )
        return dml.up_sample_2d(x, dml.Size2D(*self.pair(1, 2, 3)), mode)

    def step_reduce(self, x):
        function = self.dice.choice([dml.reduce_mean, dml.reduce_max, dml.reduce_l2])
        return x - function(x, self.dice.sample(range(4), self.dice.randint(1, 3)), True) * 0.5
