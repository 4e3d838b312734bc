"""Draws painting.jpg, for the README: python -m docs.images.draw_painting"""

from pathlib import Path

import numpy as np
from PIL import Image

import graphdsl as dml
from models import style_transfer
from models.command_line import DATA

HEIGHT, WIDTH = 400, 600

photo = dml.resize_picture(dml.read_picture(DATA / "cat.png"), HEIGHT, WIDTH)
builder = dml.GraphBuilder("cpu")
style_transfer.declare(builder, style_transfer.bundled_weights(), height=HEIGHT, width=WIDTH)
painting = style_transfer.to_picture(builder.build()(style_transfer.to_input(photo)), HEIGHT, WIDTH)
pair = Image.fromarray(np.hstack([photo, painting]))
pair.save(Path(__file__).with_name("painting.jpg"), quality=80)
