"""Real training steps: forward, backward and optimizer."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .resnet import resnet50

Step = Callable[[Any], object]
ENTITIES = 20_000


def _training(model: nn.Module, loss: Callable[[Any], torch.Tensor]) -> Step:
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()

    return step


def convnet_step(device: torch.device) -> Step:
    """Learn whether a photo was turned upside down, which needs no labels."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([3, 16, 32, 64, 128]):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 2))
    model.to(device)

    def loss(photos: torch.Tensor) -> torch.Tensor:
        turned = torch.arange(len(photos), device=device) % 2
        photos = torch.where(turned.view(-1, 1, 1, 1) == 1, photos.flip(2), photos)
        return nn.functional.cross_entropy(model(photos / 255), turned)

    return _training(model, loss)


def resnet_step(device: torch.device) -> Step:
    """Train ResNet-50 in mixed precision, on arbitrary labels. Nothing waits for the device."""
    model = resnet50().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    scaler = torch.amp.GradScaler(device.type, enabled=lacks_bfloat16)

    def step(photos: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16 if lacks_bfloat16 else torch.bfloat16):
            scores = model(photos.contiguous(memory_format=torch.channels_last) / 255)
        labels = torch.arange(len(scores), device=device) % scores.shape[1]
        loss = nn.functional.cross_entropy(scores.float(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def make_triples(count: int) -> torch.Tensor:
    """Return rows of (anchor, near, far) indices."""
    return torch.randint(ENTITIES, (count, 3), generator=torch.Generator().manual_seed(0))


def embedding_step(device: torch.device) -> Step:
    model = nn.Embedding(ENTITIES, 64, device=device)
    return _training(model, lambda rows: nn.functional.triplet_margin_loss(*model(rows).unbind(1)))
