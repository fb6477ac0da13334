"""The MGE authors' four tasks at a smaller size, for their loss functions and for `fit`.

Their networks and losses are imported from a clone of ahxmeds/multiscale-gradient-estimation.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import count
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Pair = tuple[Tensor, Tensor]
NAMES = ("denoising", "deblurring", "inpainting", "superresolution")
BLUR, MOST_NOISE = 3 / 128, 0.1
"""The blur as a share of the edge, and the noise's largest share in deblurring and inpainting."""


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    lr: float
    their_samples: Pair
    """What their loader holds."""
    their_loss: Callable[..., Tensor]
    """Takes a model, a loader, and `levels`, `batch_size0` and `scale`."""
    train: tuple
    val: tuple
    """Corrupted once, so that every arm is scored on the same inputs."""
    options: dict
    """Those of `fit` that pose the task."""
    restriction: str = "decimate"

    def error(self, model: nn.Module) -> float:
        inputs, targets = self.val
        with torch.no_grad():
            output = model.eval()(*inputs)
        return float(self.options.get("loss", F.mse_loss)(output, targets))


class DoublingBatches:
    """Gives their loss function a batch for each level, each twice as large as the one before.

    That is the paper's method. Their own loader gives every level the same number of samples.
    """

    def __init__(self, samples: Pair, size: int) -> None:
        self._samples, self._size = samples, size
        self.dataset = SimpleNamespace(batch_size_function=SimpleNamespace())  # They write to it.

    def __iter__(self) -> Iterator[list[Tensor]]:
        for level in count():
            rows = torch.randint(len(self._samples[0]), [self._size * 2**level])
            yield [part[rows] for part in self._samples]


def noised(inputs: Pair, targets: Tensor, noise_share: Callable[[Tensor], Tensor], most: float):
    """Mix the images with noise, and give the network the number that was drawn for each."""
    images, _ = inputs
    noise, drawn = torch.randn_like(images), most * torch.rand(len(images))
    return (images.lerp(noise, noise_share(drawn)[:, None, None, None]), drawn), targets


class Upscaler(nn.Module):
    """Their network learns what interpolation misses."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=2, mode="bilinear")
        return x + self.network(x)


def make_task(name: str, train: Tensor, val: Tensor) -> Task:
    """Return a task on clean images from -1 to 1, with a network that its script offers."""
    script, models = import_module(f"train_{name}"), import_module("multiscale.models")
    loss = getattr(script, f"train_multiscale_loss_{name}")
    if name == "superresolution":
        return _super_resolution(script, models, partial(loss, device="cpu"), train, val)
    # Their scripts for denoising and deblurring leave the model in eval mode, without dropout.
    model = partial(models.UNetModel, 3, 32, 3, 1, [], channel_mult=(1, 2, 4))
    degrade, augment = torch.clone, partial(noised, noise_share=torch.clone, most=MOST_NOISE)
    if name == "denoising":
        augment = partial(noised, noise_share=lambda drawn: 1 - drawn, most=1.0)
    elif name == "deblurring":
        edge, model = train.shape[-1], partial(models.resnet, 3, 3, 128, 2)
        degrade = script.blurFFT(edge, [BLUR * edge] * 2, device="cpu")
        loss = partial(loss, FP=degrade, device="cpu")
    else:  # Their inpainting cuts no holes, and uses its first batch on every level.
        model, loss = partial(model, dropout=0.5), partial(loss, device="cpu")
    pair, val_pair = (((degrade(x), torch.zeros(len(x))), x) for x in (train, val))
    torch.manual_seed(0)
    return Task(model, 5e-4, (train, train), loss, pair, augment(*val_pair), {"augment": augment})


def _super_resolution(script, models, loss: Callable, train: Tensor, val: Tensor) -> Task:
    def dissimilarity(output: Tensor, targets: Tensor) -> Tensor:
        return 1 - script.compute_ssim(output, targets).mean()

    pair, (small, large) = ((F.avg_pool2d(x / 2 + 0.5, 2), x / 2 + 0.5) for x in (train, val))
    return Task(
        lambda: Upscaler(models.SRParaConvNet()),
        1e-3,
        pair,
        lambda model, *args, **options: loss(model.network, *args, **options),
        pair,
        ((small,), large),
        {"loss": dissimilarity, "task": "super-resolve"},
        "mean",
    )
