"""PyTorch networks with random weights, for the tests and the benchmark."""

import torch
from torch import nn


def unit(inputs, outputs, kernel, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, momentum=1.0))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(unit(inputs, outputs, 3, stride), nn.ReLU(), unit(outputs, outputs, 3))
        self.shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.path(x) + self.shortcut(x))


def resnet18(more_blocks=0):
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512] + [512] * more_blocks
    stem = unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    network = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
    network(torch.randn(4, 3, 64, 64))  # Calibrates the batch norms.
    return network.eval()


class Mixer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.space = nn.Conv2d(width, width, 7, padding=3, groups=width)
        layers = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.channels = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.channels(self.space(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext():
    """The blocks of ConvNeXt-Tiny."""
    layers = []
    for inputs, width, step, count in (3, 96, 4, 3), (96, 192, 2, 3), (192, 384, 2, 9), (384, 768, 2, 3):
        layers += [nn.Conv2d(inputs, width, step, step), *(Mixer(width) for _ in range(count))]
    return nn.Sequential(*layers)


class Tagger(nn.Module):
    def __init__(self, layer=nn.LSTM):
        super().__init__()
        self.layers, self.head = layer(64, 128, 2, batch_first=True, bidirectional=True), nn.Linear(256, 20)

    def forward(self, x):
        return self.head(self.layers(x)[0])


def gru_tagger():
    return Tagger(nn.GRU)


class Likewise(nn.Module):
    def forward(self, x, y):
        return x.flatten().reshape_as(y) * x.mean(0, keepdim=True).t().expand_as(y) + y
