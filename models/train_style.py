"""Train the bundled style network, and write its weights to `data/`.

    pip install ".[samples]" torch==2.13.0 scikit-image
    python -m models.train_style

The method is that of Johnson, Alahi and Fei-Fei, "Perceptual Losses for Real-Time Style Transfer
and Super-Resolution" (2016). A frozen VGG-16 judges each painting: its features should be those
of the photograph, and their correlations those of the style picture.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from models import hub, imagenet
from models.command_line import DATA
from models.style_picture import draw_style_picture
from models.style_transfer import BORDER, MEAN

SEED = 0
STEPS = 3400
BATCH = 1
CROP = 128
PEAK_LEARNING_RATE = 0.003
STYLE_WEIGHT = 25.0
TONE_WEIGHT = 100.0
SMOOTHNESS_WEIGHT = 10.0

# Pictures that come with scikit-image, all CC0 or in the public domain, and how often each is
# drawn. Its cat is left out, so that the network never sees the samples' default picture.
PHOTOGRAPHS = {
    "astronaut": 6,
    "coffee": 5,
    "camera": 4,
    "rocket": 3,
    "brick": 1,
    "gravel": 1,
}
# The positions of VGG-16's first convolutions among its layers. A pool comes between two stages.
VGG_STAGES = ((0, 2), (5, 7), (10, 12, 14))
CONTENT_STAGE = 1


def normalized(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.InstanceNorm2d(convolution.out_channels, affine=True))


def enlarging(inputs: int, outputs: int) -> nn.ConvTranspose2d:
    """A transposed convolution that starts as bilinear interpolation, so with no chequerboard."""
    layer = nn.ConvTranspose2d(inputs, outputs, 3, stride=2, padding=1, output_padding=1)
    tent = torch.tensor([0.5, 1.0, 0.5])
    layer.weight.data = layer.weight.data[:, :, :1, :1] * torch.outer(tent, tent) * 2
    return layer


class Residual(nn.Sequential):  # type: ignore[misc]
    def __init__(self) -> None:
        first, second = (normalized(nn.Conv2d(64, 64, 3)) for _ in range(2))
        super().__init__(first, nn.ReLU(), second)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = super().forward(x)
        return change + x[:, :, 2:-2, 2:-2]


class Painter(nn.Sequential):  # type: ignore[misc]
    """The network of `models.style_transfer`, but from and to RGB in 0..1."""

    def __init__(self) -> None:
        super().__init__(
            nn.ReflectionPad2d(BORDER),
            *(normalized(nn.Conv2d(3, 16, 9, padding=4)), nn.ReLU()),
            *(normalized(nn.Conv2d(16, 32, 3, stride=2, padding=1)), nn.ReLU()),
            *(normalized(nn.Conv2d(32, 64, 3, stride=2, padding=1)), nn.ReLU()),
            *(Residual() for _ in range(5)),
            *(normalized(enlarging(64, 32)), nn.ReLU()),
            *(normalized(enlarging(32, 16)), nn.ReLU()),
            nn.Conv2d(16, 3, 9, padding=4),
        )
        # Start from a picture that is nearly flat, as a noisy one gives huge gradients.
        self[-1].weight.data *= 0.1
        self.mean = torch.from_numpy(MEAN)

    def forward(self, pictures: Tensor) -> Tensor:
        x: Tensor = super().forward(pictures.flip(1) * 255 - self.mean)
        return (x.tanh() * 150 + self.mean).flip(1) / 255


class PerceptualLoss:
    """How far paintings are from their photographs' content and from one picture's style."""

    def __init__(self, vgg: Path, style: Tensor) -> None:
        self.weights = load_file(vgg)
        self.mean, self.deviation = (
            style.new_tensor(values).view(3, 1, 1) for values in (imagenet.MEAN, imagenet.DEVIATION)
        )
        self.style = [gram_matrix(stage) for stage in self.features(style, len(VGG_STAGES))]

    def features(self, pictures: Tensor, stages: int) -> list[Tensor]:
        """Return what each of VGG's first few stages ends with."""
        x = ((pictures - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        results: list[Tensor] = []
        for stage in VGG_STAGES[:stages]:
            x = functional.max_pool2d(x, 2) if results else x
            for layer in stage:
                weight, bias = (self.weights[f"features.{layer}.{p}"] for p in ("weight", "bias"))
                x = functional.conv2d(x, weight, bias, padding=1).relu_()
            results.append(x)
        return results

    def __call__(self, paintings: Tensor, photographs: Tensor) -> Tensor:
        """Return four weighted terms: content, style, tone and smoothness."""
        features = self.features(paintings, len(VGG_STAGES))
        wanted = self.features(photographs, CONTENT_STAGE + 1)[-1]
        content = functional.mse_loss(features[CONTENT_STAGE], wanted)
        style = sum(
            (gram_matrix(stage) - target).square().mean() / target.square().mean()
            for stage, target in zip(features, self.style, strict=True)
        )
        # VGG's features say little of broad light and shade, by which the eye finds the subject.
        tone = functional.avg_pool2d((paintings - photographs).mean(1), 8).square().mean()
        roughness = paintings.diff(dim=2).abs().mean() + paintings.diff(dim=3).abs().mean()
        return torch.stack(
            [content, STYLE_WEIGHT * style, TONE_WEIGHT * tone, SMOOTHNESS_WEIGHT * roughness]
        )


def gram_matrix(features: Tensor) -> Tensor:
    """The products of each pair of channels, averaged over the picture: texture, without place."""
    rows = features.flatten(2)
    return rows @ rows.mT / rows[0].numel()


def to_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture.convert("RGB"))).permute(2, 0, 1) / 255


def load_photographs() -> Tensor:
    """Return `PHOTOGRAPHS` as one batch of squares, each as many times as it is to be drawn."""
    squares = []
    for name, count in PHOTOGRAPHS.items():
        picture = Image.fromarray(getattr(skimage.data, name)())
        squares += [to_tensor(picture.resize((512, 512), Image.Resampling.LANCZOS))] * count
    return torch.stack(squares)


def random_crops(photographs: Tensor) -> Tensor:
    """Return a batch cut at any place, angle and scale, and recoloured: many pictures from few."""

    def noise(limit: float, *shape: int) -> Tensor:
        return (torch.rand(BATCH, *shape) * 2 - 1) * limit

    chosen = photographs[torch.randint(len(photographs), [BATCH])]
    angle, scale = noise(math.pi), 0.5 * noise(0.7).exp()
    cos, sin = scale * angle.cos(), scale * angle.sin()
    affine = torch.stack([cos, -sin, noise(0.6), sin, cos, noise(0.6)], dim=1).view(BATCH, 2, 3)
    grid = functional.affine_grid(affine, [BATCH, 3, CROP, CROP], align_corners=False)
    crops = functional.grid_sample(chosen, grid, padding_mode="reflection", align_corners=False)

    grey = crops.mean(1, keepdim=True)
    crops = grey + (crops - grey) * (0.5 + noise(1.0, 1, 1, 1))
    return crops.clamp(0, 1) ** (noise(0.4, 1, 1, 1) + noise(0.3, 3, 1, 1)).exp()


def learning_rates(steps: int) -> Iterator[float]:
    """Rise to the peak over the first twentieth of the steps, and fall to 0 over the rest."""
    for step in range(1, steps + 1):
        yield PEAK_LEARNING_RATE * min(20 * step / steps, (1 - step / steps) / 0.95)


def train(
    painter: Painter, loss: PerceptualLoss, photographs: Tensor, rates: Iterable[float]
) -> None:
    optimizer = torch.optim.Adam(painter.parameters(), betas=(0.9, 0.99), fused=True)
    for step, rate in enumerate(rates, 1):
        crops = random_crops(photographs)
        terms = loss(painter(crops), crops)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        terms.sum().backward()
        nn.utils.clip_grad_norm_(painter.parameters(), 1.0)
        optimizer.step()
        if step % 100 == 0:
            print(f"Step {step}: losses", *(f"{term:.3f}" for term in terms.tolist()), flush=True)


def save_weights(painter: Painter, path: Path) -> None:
    """Use the published files' names and shapes, so that any style fits the same graph."""
    arrays = {"Mul_B": np.ones_like(MEAN), "scale_B": MEAN}
    for kind, weight, bias in (
        (nn.Conv2d | nn.ConvTranspose2d, "convolution{}_W", "convolution{}_B"),
        (nn.InstanceNorm2d, "InstanceNormalization_scale{}", "InstanceNormalization_B{}"),
    ):
        layers = [layer for layer in painter.modules() if isinstance(layer, kind)]
        for number, layer in enumerate(layers):
            for name, value in zip((weight, bias), layer.parameters(), strict=True):
                arrays[name.format(number or "")] = value.detach().half().numpy()
    np.savez(path, allow_pickle=False, **arrays)


def main() -> None:
    # One thread fixes the order of every sum, so that a run repeats.
    torch.set_num_threads(1)
    torch.manual_seed(SEED)
    style = draw_style_picture(SEED)
    vgg = hub.fetch("timm/vgg16.tv_in1k", "model.safetensors", "Training needs it.")

    painter = Painter()
    loss = PerceptualLoss(vgg, to_tensor(style)[None])
    train(painter, loss, load_photographs(), learning_rates(STEPS))
    save_weights(painter, DATA / "style_weights.npz")


if __name__ == "__main__":
    main()
