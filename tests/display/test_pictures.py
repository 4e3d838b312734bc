"""Charts and feature maps."""

import base64
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import graphdsl as dml
from graphdsl.display.charts import Bar, cost_page, roofline_chart, time_chart

BARS = [Bar("map_0", "<b>&", 1.0, 10**6, 10**6), Bar("contract_1", "b", 4.0, 10**8, 10**6)]


def elements(picture, name):
    return ElementTree.fromstring(picture._repr_svg_()).findall(f".//{{*}}{name}")


def tiles(picture):
    data = (base64.b64decode(x.get("href").split(",")[1]) for x in elements(picture, "image"))
    return [np.array(Image.open(io.BytesIO(x)).convert("RGB")) for x in data]


def test_bars_are_in_proportion_and_slowest_first():
    first, second = (float(x.get("width")) for x in elements(time_chart(BARS, "Time"), "rect"))
    assert first == 4 * second


def test_the_quickest_of_many_kernels_are_summed():
    assert "and 5 more: 5 ms (20%)" in time_chart(BARS[:1] * 25, "Time")._repr_svg_()


def test_a_long_list_of_operators_is_cut_between_names():
    bar = Bar("contract_0", "convolution_0, batch_normalization_1, activation_relu_2", 1.0, 1, 1)
    shown = [x.text for x in elements(time_chart([bar], "Time"), "text")]
    assert "convolution_0, batch_normalization_1 +1" in shown


def test_a_kernel_at_both_limits_is_on_the_roofs_corner():
    chart = roofline_chart([Bar("map_0", "", 1.0, 10**8, 10**7)], "Roofline", 1e11, 1e10)
    dot = elements(chart, "circle")[-1]
    assert f"L{float(dot.get('cx')):.1f} {float(dot.get('cy')):.1f}H" in chart._repr_svg_()


@pytest.mark.parametrize("bars", [[], [Bar("map_0", "", 0.0, 0, 0)], BARS])
def test_charts_keep_names_as_text_whatever_the_figures(bars):
    title = "<i>&"
    pages = [
        time_chart(bars, title)._repr_html_(),
        roofline_chart(bars, title, 1e11, 1e10)._repr_html_(),
        cost_page(bars, title, title),
    ]
    for page in pages:
        image = ElementTree.fromstring(page).find(".//img")
        assert image.get("alt") == title
        picture = ElementTree.fromstring(base64.b64decode(image.get("src").split(",")[1]))
        assert picture.get("aria-label") == title


def test_a_picture_is_saved_only_as_svg(tmp_path):
    chart = time_chart(BARS, "Time")
    chart.save(tmp_path / "time.svg")
    assert ElementTree.parse(tmp_path / "time.svg").getroot().get("aria-label") == "Time"
    with pytest.raises(dml.ArgumentError, match=r"\.svg"):
        chart.save(tmp_path / "time.png")


def test_feature_maps_brighten_with_value_and_mark_nan():
    (tile,) = tiles(dml.feature_maps(np.array([[-5, 0, 5], [np.nan, np.inf, 5]])))
    assert (np.diff(tile[0].sum(axis=1, dtype=int)) > 0).all()
    assert tile[1, :2].tolist() == [[255, 0, 0]] * 2


@pytest.mark.parametrize("value", [0, True, np.nan])
def test_feature_maps_show_the_first_pictures_first_channels(value):
    picture = dml.feature_maps(np.full((2, 5, 3, 4), value), limit=3)
    assert [x.shape for x in tiles(picture)] == [(3, 4, 3)] * 3
    assert picture.title == "3 of 5 channels, 3 by 4"


@pytest.mark.parametrize("shape", [(3,), (0, 2, 2), (1, 1, 1, 2, 2)])
def test_feature_maps_refuse_other_shapes(shape):
    with pytest.raises(dml.ShapeError, match="feature maps are"):
        dml.feature_maps(np.ones(shape))
