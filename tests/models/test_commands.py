"""The samples as a user runs them."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from graphdsl.tools.images import read_picture, resize, write_picture
from models import mnist, squeezenet, style_transfer
from models.command_line import DATA
from tests.models.networks import random_weights
from tests.support import published_folder, relative_error

SAMPLES = [mnist, squeezenet, style_transfer]


@pytest.fixture(autouse=True)
def work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def succeed(capsys):
    def run(sample, *arguments):
        status = sample.main(["--device", "cpu", *map(str, arguments)])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run


@pytest.fixture
def fail(capsys):
    def run(sample, *arguments):
        assert sample.main(["--device", "cpu", *map(str, arguments)]) == 1
        message = capsys.readouterr().err
        assert "error: " in message
        return message

    return run


def small_cat(height=48, width=64):
    write_picture("small.png", resize(read_picture(DATA / "cat.png"), height, width))
    return Path("small.png")


def test_mnist_runs_as_a_module_with_no_arguments():
    finished = subprocess.run(
        [sys.executable, "-m", "models.mnist"], cwd=DATA.parent, capture_output=True, text=True
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "Digit: 7" in finished.stdout


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_failure_reaches_the_shell_as_one_line(sample):
    command = [sys.executable, "-m", sample.__name__, "absent.png"]
    finished = subprocess.run(command, cwd=DATA.parent, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (1, "error: absent.png does not exist\n")


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_device_and_the_time_are_printed(device, precision, succeed):
    options = ["--device", device.name, "--precision", precision]
    printed = succeed(mnist, DATA / "digits" / "3.png", *options)
    assert "Digit: 3" in printed
    assert f"Device: {device}\n" in printed
    assert re.search(r"Time: .* \d+\.\d ms", printed)
    assert ("not a GPU's time" in printed) == (device.name == "cuda-sim")


@pytest.mark.parametrize("weights", ["bundled", "published"])
def test_mnist_reads_the_published_picture(weights, succeed):
    picture = published_folder() / "mnist_image1.png"
    assert "Digit: 1" in succeed(mnist, picture, "--weights", weights)


def test_mnist_downloads_the_published_weights_on_first_use(site, succeed, request):
    folder = "mnist-8_tensor_data"
    shutil.copytree(published_folder() / folder, site.folder / folder)
    cache = request.getfixturevalue("first_use")
    assert "Digit: 7" in succeed(mnist, "--weights", "published")
    assert len(list((cache / folder).iterdir())) == 6


def test_squeezenet_knows_a_labrador(succeed):
    best = succeed(squeezenet, published_folder() / "dog2.jpg").splitlines()[-5]
    assert best.endswith("Labrador retriever (class 208)")


def test_squeezenet_sees_a_cat_in_the_default_picture(succeed):
    published_folder()
    assert " cat (class" in succeed(squeezenet).splitlines()[-5]


def test_each_style_paints_its_own_picture_and_states_its_licence(succeed):
    published_folder()
    for style in style_transfer.STYLES:
        assert "personal or research use" in succeed(style_transfer, small_cat(), "--style", style)
    paintings = [read_picture(f"small_{style}.png") / 255 for style in style_transfer.STYLES]
    for one, other in itertools.combinations(paintings, 2):
        assert relative_error(one, other) > 0.1


@pytest.mark.parametrize(("height", "width"), [(41, 41), (42, 63), (103, 44)])
def test_a_styled_picture_keeps_its_size(height, width, succeed, monkeypatch):
    monkeypatch.setattr(style_transfer, "published_weights", lambda style: random_weights)
    succeed(style_transfer, small_cat(height, width), "--output", "styled.jpg")
    assert read_picture("styled.jpg").shape == (height, width, 3)


def test_the_style_network_takes_and_gives_bgr():
    assert style_transfer.to_input(np.array([[[1, 2, 3]]], np.uint8)).ravel().tolist() == [3, 2, 1]
    result = np.full((1, 3, 4, 4), 9, np.float32)
    result[0, :, 0, 0] = [-42, 99.6, 273]
    assert style_transfer.to_picture(result, 1, 1).tolist() == [[[255, 100, 0]]]


@pytest.mark.parametrize(("height", "width"), [(40, 90), (90, 40)])
def test_a_picture_too_small_to_style_is_refused(height, width, fail):
    assert "41 pixels" in fail(style_transfer, small_cat(height, width))


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_input_picture_is_never_overwritten(link, fail):
    picture = small_cat()
    before = picture.read_bytes()
    if link:
        link(picture, "alias.png")
    output = "alias.png" if link else picture.resolve()
    assert "is the input picture" in fail(style_transfer, picture, "--output", output)
    assert picture.read_bytes() == before


@pytest.mark.parametrize(
    ("output", "reason"), [("absent/styled.png", "no folder absent"), ("styled", ".png or .jpg")]
)
def test_a_bad_destination_is_refused_before_any_work(output, reason, fail, first_use, site):
    assert reason in fail(style_transfer, "--output", output)
    assert site.requested == []


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_file_that_is_no_picture_is_refused(sample, fail):
    Path("notes.png").write_text("shopping list")
    assert "notes.png is not a picture" in fail(sample, "notes.png")


@pytest.mark.parametrize("sample", SAMPLES)
def test_an_unknown_device_is_refused(sample, fail):
    assert "abacus" in fail(sample, "--device", "abacus")


@pytest.mark.parametrize("sample", SAMPLES)
def test_an_unknown_precision_is_refused(sample, capsys):
    with pytest.raises(SystemExit, match="2"):
        sample.main(["--precision", "int3"])
    assert "float16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sample", "entries"),
    [
        (squeezenet, ["imagenet_categories.txt", "squeezenet_tensor_data/ (52 files"]),
        (style_transfer, ["candy_tensor_data/ (64 files"]),
    ],
)
def test_a_failed_download_names_every_file_needed(sample, entries, fail, first_use):
    message = fail(sample)
    for part in [*entries, str(first_use)]:
        assert part in message
