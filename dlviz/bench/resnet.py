"""ResNet-50 (He et al., 2015), so that the benchmark needs no torchvision."""

from __future__ import annotations

import torch
from torch import nn

STAGES = (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)  # width, blocks, first stride


def _conv(before: int, after: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))


class Bottleneck(nn.Module):
    """Three convolutions, whose result is added to their input."""

    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        after = 4 * width
        self.body = nn.Sequential(
            _conv(before, width, 1),
            nn.ReLU(inplace=True),
            _conv(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _conv(width, after, 1),
        )
        self.shortcut = nn.Identity() if before == after else _conv(before, after, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.body(images) + self.shortcut(images))


def resnet50() -> nn.Module:
    layers = [_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, blocks, stride in STAGES:
        for number in range(blocks):
            layers.append(Bottleneck(channels, width, 1 if number else stride))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
