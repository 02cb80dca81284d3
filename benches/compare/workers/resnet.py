"""ResNet-18, from He et al., "Deep Residual Learning for Image Recognition" (2015), table 1."""

from itertools import pairwise

import torch
from torch import nn

WIDTHS = [64, 64, 64, 128, 128, 256, 256, 512, 512]


def normalised(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.residual = nn.Sequential(
            normalised(inputs, outputs, 3, stride),
            nn.ReLU(),
            normalised(outputs, outputs, 3, 1),
        )
        self.shortcut = (
            normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.residual(features) + self.shortcut(features))


def resnet18(classes: int) -> nn.Module:
    return nn.Sequential(
        normalised(3, WIDTHS[0], 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *(Block(*widths) for widths in pairwise(WIDTHS)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(WIDTHS[-1], classes),
    )
