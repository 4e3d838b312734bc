"""Loops over several kernels, through an operator that exists only here."""

import numpy as np
import pytest

from graphdsl.ir.primitives import Window
from graphdsl.ir.scalar import call
from graphdsl.ir.tensor import Tensor
from graphdsl.ops.core.lowering import contract, loop, map_over, read
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.registry import OPERATORS
from tests.support import assert_close, build, noise, with_arena


@operator
def recur(inputs: Tensor, first: Tensor, matrix: Tensor, shift: int = 0) -> Tensor:
    """`h = tanh(h @ matrix + input) + c`, where `c` sums the earlier `h`, `shift` rows on."""

    def body(step, states):
        h, c = states
        product = contract(
            h.shape,
            h.dtype,
            lambda _: [Window()],
            h.shape[1],
            lambda _, row, k: read(h, (*row, k)),
            lambda _, taps, k, n: read(matrix, (k, n)),
        )

        def following(at):
            return call("tanh", read(product, at) + read(inputs, (step, *at))) + read(c, at) / 8

        def summed(at):
            return read(c, at) + read(h, ((at[0] + shift) % h.shape[0], at[1]))

        total = map_over(h.shape, h.dtype, summed)
        return map_over(h.shape, h.dtype, following), total

    return loop(inputs.shape[0], [first, first], body)[0]


del OPERATORS["recur"]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(OPERATORS, "recur", recur)


def by_hand(inputs, first, matrix, shift=0):
    history, c = [first.astype(np.float64)], first
    for row in inputs:
        history.append(np.tanh(history[-1] @ matrix + row) + c / 8)
        c = c + np.roll(history[-2], -shift, 0)
    return np.stack(history)


def test_loops_take_any_number_of_rounds_and_follow_one_another(device):
    first, matrix = noise(3, 9), noise(9, 9) / 4

    def network(x):
        return recur(recur(x @ matrix, first, matrix), first, matrix)

    model = build(with_arena(device), network, ["T", 3, 9])
    for steps in (0, 1, 6, 6):
        x = noise(steps, 3, 9)
        assert_close(model(x), by_hand(by_hand(x @ matrix, first, matrix), first, matrix))


def test_only_what_depends_on_the_round_is_repeated():
    def network(x):
        return recur(x @ noise(9, 9), noise(3, 9), noise(9, 9))

    paragraphs = build("cpu", network, [5, 3, 9]).explain().split("\n\n")
    repeats = ["repeats 5 times" in x for x in paragraphs if "  cost" in x]
    assert repeats == [False, True, True, True, False]


@pytest.mark.parametrize(("shift", "blocks"), [(0, 3), (1, 1)])
def test_a_persistent_kernel_gives_blocks_only_to_independent_rows(cuda_device, shift, blocks):
    x, first, matrix = noise(5, 3, 9), noise(3, 9), noise(9, 9) / 4
    model = build(cuda_device, lambda x: recur(x @ matrix, first, matrix, shift), x)
    assert [x.name for x in model.kernels] == ["contract_0", "loop_1", "map_2"]
    assert f"persistent, with {blocks} block" in model.explain()
    assert_close(model(x), by_hand(x @ matrix, first, matrix, shift))
