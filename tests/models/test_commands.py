"""The samples as a user runs them."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from graphdsl.tools.images import read_picture, resize, write_picture
from models import (
    hub,
    imagenet,
    mnist,
    mobilenet,
    resnet,
    squeezenet,
    style_transfer,
    super_resolution,
)
from models.command_line import DATA
from tests.models.networks import random_weights, run_onnx
from tests.support import deferred, onnx_folder, published_folder, relative_error

SAMPLES = [mnist, mobilenet, resnet, squeezenet, style_transfer, super_resolution]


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


@pytest.mark.parametrize("sample", deferred(pytest.mark.slow, SAMPLES, keep=[mnist]))
def test_a_failure_reaches_the_shell_as_one_line(sample):
    command = [sys.executable, "-m", sample.__name__, "absent.png"]
    finished = subprocess.run(command, cwd=DATA.parent, capture_output=True, text=True)
    complaint = "error: cannot read absent.png: No such file or directory\n"
    assert (finished.returncode, finished.stderr) == (1, complaint)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_device_and_the_time_are_printed(device, precision, succeed):
    options = ["--device", device.name, "--precision", precision]
    printed = succeed(mnist, DATA / "digits" / "3.png", *options)
    assert "Digit: 3" in printed
    assert f"Device: {device}\n" in printed
    assert re.search(r"Time: .* \d+\.\d ms", printed)
    assert ("not a GPU's time" in printed) == (device.name == "cuda-sim")


def test_mnist_answers_for_each_of_several_pictures(succeed):
    pictures = [DATA / "digits" / f"{digit}.png" for digit in (4, 1, 9)]
    lines = succeed(mnist, *pictures, "--device", "reference").splitlines()[-3:]
    for line, picture in zip(lines, pictures, strict=True):
        assert line.startswith(f"{picture}: Digit: {picture.stem} (")


@pytest.mark.parametrize("weights", ["bundled", "published"])
def test_mnist_reads_the_published_picture(weights, succeed):
    picture = published_folder() / "mnist_image1.png"
    assert "Digit: 1" in succeed(mnist, picture, "--weights", weights)


@pytest.mark.needs("pooch", "tqdm")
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


@pytest.mark.slow
def test_mobilenet_answers_for_each_picture_of_a_batch(site, succeed, request):
    """The classifier is made up here: class k reads the features of picture k."""
    pictures = [published_folder() / "dog2.jpg", DATA / "cat.png"]
    description = onnx.load(onnx_folder() / "mobilenet_features.onnx")
    classifier = np.zeros((1000, 1280, 1, 1), np.float32)
    classifier[:2, :, 0, 0] = run_onnx(description, imagenet.read_batch(pictures))
    cache = request.getfixturevalue("first_use")
    shutil.copytree(pictures[0].parent / mobilenet.WEIGHTS_FOLDER, cache / mobilenet.WEIGHTS_FOLDER)
    shutil.copy(pictures[0].parent / imagenet.LABELS_FILE, cache)
    (cache / mobilenet.WEIGHTS_FOLDER).chmod(0o700)
    (cache / mobilenet.CLASSIFIER_FILE).unlink(missing_ok=True)
    (site.folder / mobilenet.WEIGHTS_FOLDER).mkdir()
    np.save(site.folder / mobilenet.CLASSIFIER_FILE, classifier)

    lines = succeed(mobilenet, *pictures).splitlines()[-12:]
    assert site.requested == [mobilenet.CLASSIFIER_FILE]
    assert lines[::6] == [f"{picture}:" for picture in pictures]
    assert [line[-9:] for line in lines[1::6]] == ["(class 0)", "(class 1)"]


@pytest.mark.slow
@pytest.mark.parametrize("depth", resnet.DESIGNS)
def test_resnet_knows_a_labrador_and_a_cat(depth, succeed):
    pictures = published_folder() / "dog2.jpg", DATA / "cat.png"
    dog, cat = succeed(resnet, *pictures, "--depth", depth).splitlines()[-11::6]
    assert dog.endswith("Labrador retriever (class 208)")
    assert " cat (class" in cat


def test_with_no_network_resnet_says_at_once_how_to_do_without(fail, unreachable_hub):
    assert re.fullmatch(r"error: http.*/config.json could not be .*\n.*--labels.*\n", fail(resnet))
    Path("labels").write_text("thing\n" * 1000)
    message = fail(resnet, "--labels", "labels")
    assert re.fullmatch(r"error: http.*/timm/resnet18.*\n.*--weights.*\n", message)


def test_a_file_from_the_hub_needs_no_network_the_second_time(unreachable_hub):
    folder, commit = unreachable_hub / "models--someone--network", "0" * 40
    kept = folder / "snapshots" / commit / "weights"
    for path, text in [(folder / "refs" / "main", commit), (kept, "1 2 3")]:
        path.parent.mkdir(parents=True)
        path.write_text(text)
    assert hub.fetch("someone/network", "weights", "") == kept


def test_resnet_refuses_files_that_do_not_fit(fail):
    import safetensors.numpy

    Path("labels").write_text("thing\n" * 1000)
    Path("few").write_text("cat\ndog\n")
    Path("other").write_bytes(safetensors.numpy.save({"conv1.weight": np.ones(3, np.float32)}))
    assert "2 lines, not 1000" in fail(resnet, "--labels", "few")
    assert "cannot be read as safetensors" in fail(resnet, "--labels", "labels", "--weights", "few")
    assert "no 'conv1.weight' of shape" in fail(resnet, "--labels", "labels", "--weights", "other")


def test_an_enlarged_picture_is_nearer_the_original_than_a_stretched_one(succeed):
    published_folder()
    original = resize(read_picture(DATA / "cat.png"), 144, 192)
    small = np.array(Image.fromarray(original).resize((64, 48), Image.Resampling.BICUBIC))
    write_picture("small.png", small)
    assert "small_x3.png (192x144)" in succeed(super_resolution, "small.png")
    stretched = resize(small, 144, 192)
    assert relative_error(read_picture("small_x3.png"), original) < relative_error(
        stretched, original
    )


def test_the_default_style_needs_no_download_and_keeps_the_subject(succeed, first_use, site):
    picture = small_cat(100, 152)
    printed = succeed(style_transfer, picture, "--device", "reference")
    assert "small_strokes.png (152x100)" in printed
    assert "personal or research use" not in printed
    assert site.requested == []
    assert (DATA / "style_weights.npz").stat().st_size < 2_000_000

    photo, painting = read_picture(picture), read_picture("small_strokes.png")
    tones = [resize(x, 12, 19).mean(axis=2).ravel() for x in (photo, painting)]
    assert np.corrcoef(tones)[0, 1] > 0.7
    # The cat is brown all over, and the style's shadows are blue.
    blue = [np.mean(x[..., 2] > x[..., 0] + 20.0) for x in (photo, painting)]
    assert blue[0] < 0.01 < 0.1 < blue[1]


def test_each_style_paints_its_own_picture_and_states_its_licence(succeed):
    published_folder()
    for style in style_transfer.STYLES:
        assert "personal or research use" in succeed(style_transfer, small_cat(), "--style", style)
    paintings = [read_picture(f"small_{style}.png") / 255 for style in style_transfer.STYLES]
    for one, other in itertools.combinations(paintings, 2):
        assert relative_error(one, other) > 0.1


@pytest.mark.parametrize(("height", "width"), [(41, 41), (42, 63), (103, 44)])
@pytest.mark.parametrize("name", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_styled_picture_keeps_its_size(name, height, width, succeed):
    succeed(style_transfer, small_cat(height, width), "--output", "styled.jpg", "--device", name)
    assert read_picture("styled.jpg").shape == (height, width, 3)


def test_the_style_network_takes_and_gives_bgr():
    assert style_transfer.to_input(np.array([[[1, 2, 3]]], np.uint8)).ravel().tolist() == [3, 2, 1]
    result = np.full((1, 3, 4, 4), 9, np.float32)
    result[0, :, 0, 0] = [-42, 99.6, 273]
    assert style_transfer.to_picture(result, 1, 1).tolist() == [[[255, 100, 0]]]


@pytest.mark.parametrize(("height", "width"), [(40, 90), (90, 40)])
def test_a_picture_too_small_to_style_is_refused(height, width, fail):
    assert "41 pixels" in fail(style_transfer, small_cat(height, width))


@pytest.mark.parametrize("sample", [style_transfer, super_resolution])
@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_input_picture_is_never_overwritten(link, sample, fail):
    picture = small_cat()
    before = picture.read_bytes()
    if link:
        link(picture, "alias.png")
    output = "alias.png" if link else picture.resolve()
    assert "is the input" in fail(sample, picture, "--output", output)
    assert picture.read_bytes() == before


@pytest.mark.parametrize("sample", [style_transfer, super_resolution])
def test_another_kind_of_file_is_replaced_only_with_force(sample, fail, succeed, monkeypatch):
    monkeypatch.setattr(sample, "published_weights", lambda *style: random_weights)
    picture, output = small_cat(), Path("notes.png")
    output.write_text("shopping list")
    arguments = [picture, "--output", output, "--device", "reference"]
    assert "--force" in fail(sample, *arguments)
    assert output.read_text() == "shopping list"
    succeed(sample, *arguments, "--force")
    assert read_picture(output).size


@pytest.mark.parametrize(
    ("output", "reason"), [("absent/styled.png", "no folder absent"), ("styled", ".png or .jpg")]
)
def test_a_bad_destination_is_refused_before_any_work(output, reason, fail, first_use, site):
    assert reason in fail(style_transfer, "--style", "candy", "--output", output)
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
        (mobilenet, ["mobile_net_data/ (265 files", mobilenet.CLASSIFIER_FILE]),
        (super_resolution, ["super_resolution_10_data/ (8 files"]),
    ],
)
@pytest.mark.needs("pooch", "tqdm")
def test_a_failed_download_names_every_file_needed(sample, entries, fail, first_use):
    message = fail(sample, *(["--style", "candy"] if sample is style_transfer else []))
    for part in [*entries, str(first_use)]:
        assert part in message
