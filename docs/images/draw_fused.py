"""Draws fused.svg from the README's example: python docs/images/draw_fused.py"""

import re
from pathlib import Path

from graphdsl.display.diagram import operator_cards
from graphdsl.display.drawing import draw
from graphdsl.display.folding import fold
from graphdsl.display.markup import Picture, counted, tag, text
from graphdsl.runtime.model import engine_of, model_cards

HERE = Path(__file__).parent
MARGIN, TOP, GAP = 12, 34, 70


def main() -> None:
    readme = (HERE.parent.parent / "README.md").read_text(encoding="utf-8")
    example = {}
    exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], example)
    model = example["model"].to("cpu")
    network = engine_of(model).network
    declared = draw(
        fold(operator_cards(network.declarations, network.outputs)),
        f"builder: {counted(len(example['builder'].operators), 'operator')}",
    )
    fused = draw(
        fold(model_cards(model)),
        f"model: {counted(len(model.kernels), 'kernel')}",
    )

    parts, x = [], MARGIN
    for picture in (declared, fused):
        parts.append(text(picture.title, x + picture.width / 2, 24, "middle", font_weight="bold"))
        parts.append(tag("g", picture._body, transform=f"translate({x} {TOP})"))
        x += picture.width + GAP
    height = TOP + max(declared.height, fused.height) + MARGIN
    parts.append(text("→", MARGIN + declared.width + GAP / 2, height / 2, "middle", font_size=32))
    title = "Operators, and the kernels that they are fused into"
    Picture(title, x - GAP + MARGIN, height, "\n".join(parts)).save(HERE / "fused.svg")


if __name__ == "__main__":
    main()
