"""`graphdsl info`, which describes a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import click

import graphdsl as dml
from graphdsl.cli import options
from graphdsl.cli.terminal import say, say_json, say_table, tensor_text
from graphdsl.display.markup import counted


@click.command()
@options.running_model
@click.option("--explain", is_flag=True, help="Also describe each kernel, and what it fuses.")
@options.sizes
@options.as_json
def info(
    source: options.ModelOptions, explain: bool, sizes: Mapping[str, int], as_json: bool
) -> None:
    """Show a model's inputs, outputs, states, weights and operators."""
    from graphdsl.cli.loading import open_model

    if sizes and not explain:
        raise click.UsageError("--size is for the figures of --explain")
    # The reference compiles nothing, so it answers at once.
    model = open_model(source, None if explain or source.device else "reference")
    facts = describe(model)
    if explain:
        facts["explanation"] = model.explain(**sizes)
    if as_json:
        say_json(facts)
        return
    show(facts)
    say(f"Operators: {sum(facts['operators'].values())}")
    say_table(facts["operators"].items(), "  ")
    if explain:
        say(f"\n{facts['explanation']}")


def describe(model: dml.Model) -> dict[str, Any]:
    """Return what `info` and `convert` report about a model, as JSON values."""
    from graphdsl.graph.records import Operator
    from graphdsl.runtime.model import engine_of

    def tensors(descriptions: Mapping[str, dml.TensorDesc]) -> dict[str, Any]:
        return {
            name: {
                "dtype": desc.data_type.value,
                "shape": [size if isinstance(size, int) else str(size) for size in desc.sizes],
            }
            for name, desc in descriptions.items()
        }

    engine, weights = engine_of(model), model.weights.values()
    subjects = (declaration.subject for declaration in engine.network.declarations)
    kinds = Counter(subject.kind for subject in subjects if isinstance(subject, Operator))
    return {
        "inputs": tensors(model.inputs),
        "outputs": tensors(model.outputs),
        **({"states": tensors(model.states)} if model.states else {}),
        "precision": model.precision,
        "profiles": [
            {str(symbol): list(limits) for symbol, limits in ranges.of.items()}
            for ranges in engine.declared_profiles
        ],
        "weights": {
            "tensors": len(weights),
            "elements": sum(array.size for array in weights),
            "bytes": sum(array.nbytes for array in weights),
        },
        "operators": dict(kinds.most_common()),
    }


def show(facts: Mapping[str, Any]) -> None:
    rows = [
        (side, f"{name}  {tensor_text(x['dtype'], x['shape'])}")
        for side in ("Input", "Output", "State")
        for name, x in facts.get(f"{side.lower()}s", {}).items()
    ]
    rows.append(("Precision", facts["precision"]))
    for place, profile in enumerate(facts["profiles"]):
        ranges = (f"{name}={':'.join(map(str, limits))}" for name, limits in profile.items())
        rows.append((f"Profile {place}", ",".join(ranges)))
    weights = facts["weights"]
    numbers, tensors = counted(weights["elements"], "number"), counted(weights["tensors"], "tensor")
    rows.append(("Weights", f"{numbers} in {tensors}, {counted(weights['bytes'], 'byte')}"))
    say_table((f"{heading}:", text) for heading, text in rows)
