"""Networks that the benchmarks name with --model."""

from itertools import pairwise

from safetensors.torch import load_file
from torch import Tensor, nn


def flattened(num_classes: int, input_shape: tuple[int, ...]) -> nn.Module:
    """For colour images: four halvings, then a flatten and two linear layers."""

    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    layers = block(3, 16, 2)
    for inputs, outputs in pairwise((16, 32, 64, 128)):
        layers += block(inputs, outputs, 2) + block(outputs, outputs, 1)
    cells = (input_shape[1] // 16) * (input_shape[2] // 16)
    head = nn.Linear(128 * cells, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, num_classes)
    return nn.Sequential(*layers, nn.Flatten(), *head)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (y + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """The ResNet-18 of He et al. (2016), with the layer names of timm and torchvision."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1, self.maxpool = nn.BatchNorm2d(64), nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(inputs, outputs), BasicBlock(outputs, outputs))
            for inputs, outputs in pairwise((64, 64, 128, 256, 512))
        )
        self.fc = nn.Linear(512, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x.expand(-1, 3, -1, -1))).relu_())
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def untrained(num_classes: int) -> nn.Module:
    """Stands in for `pretrained` at the tiny size, which downloads nothing."""
    return ResNet18(num_classes)


def pretrained(num_classes: int) -> nn.Module:
    """timm's `resnet18.a1_in1k` under a new last layer. It needs `huggingface_hub`."""
    from huggingface_hub import hf_hub_download

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model = ResNet18(1000)
    model.load_state_dict(weights)
    model.fc = nn.Linear(512, num_classes)
    return model


def monai_resnet(num_classes: int) -> nn.Module:
    """MONAI's ResNet-10 for colour images, with a quarter of its widths. It needs `monai`."""
    from monai.networks.nets import resnet10

    return resnet10(spatial_dims=2, conv1_t_stride=2, widen_factor=0.25, num_classes=num_classes)


def monai_unet(num_classes: int) -> nn.Module:
    """MONAI's UNet for colour images, which has instance norm. It needs `monai`."""
    from monai.networks.nets import UNet

    return UNet(2, 3, num_classes, channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2)
