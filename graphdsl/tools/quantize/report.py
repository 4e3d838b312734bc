"""What `quantize` changed, and the error that it caused."""

from collections.abc import Mapping
from dataclasses import dataclass

from graphdsl.display.markup import amount, counted


@dataclass(frozen=True)
class QuantizationReport:
    """Each error is the root mean square of a change, over that of the original."""

    weight_errors: Mapping[str, float]
    """For each weight that was quantised."""
    output_errors: Mapping[str, float]
    """For each output, over the calibration inputs. It is empty if there were none."""
    activations: int
    """How many activations were quantised."""
    bytes_before: int
    """The size of the weights that were quantised."""
    bytes_after: int

    def __str__(self) -> str:
        worst = max(self.weight_errors, key=self.weight_errors.__getitem__)
        activations = f" and {counted(self.activations, 'activation')}" * bool(self.activations)
        sizes = f"from {amount(self.bytes_before, 'B')} to {amount(self.bytes_after, 'B')}"
        return "\n".join(
            [
                f"Quantised {counted(len(self.weight_errors), 'weight')}{activations}, {sizes}.",
                f"The largest error in a weight is {self.weight_errors[worst]:.2%}, in {worst!r}.",
                *(
                    f"The error in the output {x!r} is {y:.2%}."
                    for x, y in self.output_errors.items()
                ),
            ]
        )
