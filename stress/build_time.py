"""Build time against the size of the graph: `python -m stress.build_time`."""

import os
import tempfile
import time
from collections.abc import Callable

import click
import numpy as np

import graphdsl as dml

Shape = Callable[[dml.GraphBuilder, dml.Expression, int], dml.Expression]


def chain(builder: dml.GraphBuilder, x: dml.Expression, operators: int) -> dml.Expression:
    for _ in range(operators // 2):
        x = dml.activation_tanh(x * 1.01)
    return x


def diamonds(builder: dml.GraphBuilder, x: dml.Expression, operators: int) -> dml.Expression:
    for _ in range(operators // 3):
        x = dml.activation_tanh(x) + dml.activation_relu(x)
    return x


def join(builder: dml.GraphBuilder, x: dml.Expression, operators: int) -> dml.Expression:
    return dml.join([x, *(builder.input(f"x{i}", x.shape) for i in range(operators))], 1)


def layers(builder: dml.GraphBuilder, x: dml.Expression, operators: int) -> dml.Expression:
    for number in range(operators // 2):
        x = dml.activation_relu(x @ builder.weight(f"w{number}", np.eye(16, dtype=np.float32)))
    return x


def seconds(shape: Shape, operators: int) -> float:
    """Of processor time, from the first operator to the end of the first run, with no cache."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRAPHDSL_CACHE"] = cache
        builder, start = dml.GraphBuilder("cpu"), time.process_time()
        model = builder.build(outputs=[shape(builder, builder.input("x", [4, 16]), operators)])
        model(*[np.ones((4, 16), np.float32)] * len(model.inputs))
        return time.process_time() - start


@click.command()
@click.option("--operators", default=10_000, help="In the longest chain.")
def main(operators: int) -> None:
    seconds(chain, 2)  # Loads LLVM.
    shapes: dict[Shape, int] = {chain: 1, diamonds: 1, join: 10, layers: 5}
    for shape, divisor in shapes.items():
        for count in (operators // divisor // 10, operators // divisor):
            taken = seconds(shape, count)
            each = 1000 * taken / count
            click.echo(
                f"{shape.__name__:<9}{count:>7,} operators {taken:6.2f} s {each:6.2f} ms each"
            )


if __name__ == "__main__":
    main()
