"""Digits as users give them are read as well as MNIST's own."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

import graphdsl as dml
from models import mnist
from models.command_line import DATA
from models.handwriting import read_digit

# Pen strokes in a box 1 wide and 2 high.
STROKES = {
    0: [
        (0.5, 0),
        (0.1, 0.3),
        (0, 1),
        (0.1, 1.7),
        (0.5, 2),
        (0.9, 1.7),
        (1, 1),
        (0.9, 0.3),
        (0.5, 0),
    ],
    1: [(0.5, 0), (0.5, 2)],
    2: [(0, 0.3), (0.5, 0), (1, 0.3), (0.9, 0.9), (0, 2), (1.2, 2)],
    3: [(0, 0.1), (0.7, 0), (1, 0.4), (0.4, 0.95), (1, 1.3), (0.8, 1.9), (0, 2)],
    4: [(0.1, 0), (0, 1.1), (1, 1.1), (1, 0), (1, 2)],
    7: [(0, 0), (1.1, 0), (0.4, 2)],
}


@pytest.fixture(scope="module")
def model():
    builder = dml.GraphBuilder(dml.Device("reference"))
    mnist.declare(builder, mnist.bundled_weights())
    return builder.build()


def dark_on_light(digit):
    return ImageOps.invert(digit)


def small_in_a_corner_with_a_speck(digit):
    page = Image.new("L", (640, 400), "white")
    page.paste(ImageOps.invert(digit).resize((140, 140)), (20, 250))
    page.paste("black", (600, 20, 602, 22))
    return page


def cropped_close(digit):
    return ImageOps.invert(digit.crop(digit.getbbox()))


def on_transparency(colour):
    def draw(digit):
        sheet = Image.new("RGBA", (100, 100), colour)
        sheet.putalpha(digit.resize(sheet.size))
        return sheet

    return pytest.param(draw, id=f"{colour}_on_transparency")


def photographed_in_uneven_light(digit):
    ink = np.asarray(digit.resize((300, 300)))[..., np.newaxis] / 255
    light = np.linspace(1, 0.6, 300)[:, np.newaxis]
    colours = (ink * [30, 40, 120] + (1 - ink) * [220, 210, 190]) * light
    grain = np.random.default_rng(0).normal(0, 5, colours.shape)
    return Image.fromarray((colours + grain).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    "present",
    [
        Image.Image.copy,
        dark_on_light,
        small_in_a_corner_with_a_speck,
        cropped_close,
        on_transparency("black"),
        on_transparency("white"),
        photographed_in_uneven_light,
    ],
)
def test_every_digit_is_read(present, model, tmp_path):
    answers = []
    for digit in range(10):
        with Image.open(DATA / "digits" / f"{digit}.png") as image:
            present(image).save(tmp_path / "digit.png")
        answers.append(model(read_digit(tmp_path / "digit.png")).argmax())
    assert answers == list(range(10))


@pytest.mark.parametrize("digit", STROKES)
@pytest.mark.parametrize("pen", [1, 40])
def test_a_drawing_is_read_whatever_the_pen(digit, pen, model, tmp_path):
    page = Image.new("RGB", (800, 600), "white")
    points = [(300 + 200 * x, 100 + 200 * y) for x, y in STROKES[digit]]
    ImageDraw.Draw(page).line(points, "black", pen, joint="curve")
    page.save(tmp_path / "drawing.png")
    assert model(read_digit(tmp_path / "drawing.png")).argmax() == digit


@pytest.mark.parametrize("size", [14, 40, 150])
@pytest.mark.parametrize("boldness", [0, 0.03], ids=["regular", "bold"])
@pytest.mark.parametrize("slant", [0, 0.2], ids=["upright", "italic"])
def test_printed_digits_are_read(size, boldness, slant, model, tmp_path):
    """Pillow's own font is not among those of training, and its 1 has a flag but no foot."""
    font, answers = ImageFont.load_default(size), []
    for digit in "0123456789":
        page = Image.new("L", (2 * size, 2 * size))
        ImageDraw.Draw(page).text((size, 0), digit, 255, font, stroke_width=boldness * size)
        shear = (1, slant, 0, 0, 1, 0)
        page = page.transform(page.size, Image.Transform.AFFINE, shear, Image.Resampling.BICUBIC)
        ImageOps.invert(page).save(tmp_path / "digit.png")
        answers.append(model(read_digit(tmp_path / "digit.png")).argmax())
    assert answers == list(range(10))


@pytest.mark.parametrize("size", [(3, 3), (500, 1), (1, 500)])
def test_a_lone_dot_gives_a_valid_input(size, tmp_path):
    page = Image.new("L", size)
    page.putpixel((size[0] // 2, size[1] // 2), 255)
    page.save(tmp_path / "dot.png")
    batch = read_digit(tmp_path / "dot.png")
    assert (batch.shape, batch.dtype) == ((1, 1, 28, 28), np.float32)
    assert (batch.min(), batch.max()) == (0, 1)


@pytest.mark.parametrize("colour", ["white", "black", "#00000000"])
@pytest.mark.parametrize("size", [(1, 1), (50, 50)])
def test_a_blank_picture_is_refused(colour, size, tmp_path):
    Image.new("RGBA", size, colour).save(tmp_path / "blank.png")
    with pytest.raises(dml.GraphDSLError, match="is blank"):
        read_digit(tmp_path / "blank.png")
