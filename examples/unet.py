"""Trains a small U-Net to tell, pixel by pixel, discs from squares in noisy pictures."""

from __future__ import annotations

import argparse

import numpy as np
from numpy.typing import NDArray

import anyconv as ac
from anyconv import layers

CLASSES = ("background", "disc", "square")


def two_convolutions(in_channels: int, out_channels: int) -> ac.Layer:
    stack: list[ac.Layer] = []
    for channels in (in_channels, out_channels):
        stack += [layers.Conv2d(channels, out_channels, 3, padding=1, bias=False), layers.BatchNorm2d(out_channels)]
        stack.append(layers.ReLU())
    return ac.Sequential(*stack)


class UNet(ac.Layer):
    """Each level halves the picture, hands it to the level below, and joins the answer to what it saw itself."""

    def __init__(self, in_channels: int, width: int, levels: int) -> None:
        super().__init__()
        self.down = two_convolutions(in_channels, width)
        self.below = UNet(width, 2 * width, levels - 1) if levels > 1 else two_convolutions(width, 2 * width)
        self.enlarge = layers.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.up = two_convolutions(2 * width, width)

    def forward(self, x: ac.Edge) -> ac.Edge:
        skip = self.down(x)
        coarse = self.enlarge(self.below(ac.ops.max_pool2d(skip, 2)))
        joined: ac.Edge = self.up(ac.ops.cat([skip, coarse], 1))
        return joined


def pictures(count: int, side: int, seed: int) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """Both kinds of shape are equally bright, so only their outlines tell them apart."""
    random, (rows, columns) = np.random.default_rng(seed), np.mgrid[:side, :side]
    masks = np.zeros((count, side, side), np.uint8)
    for mask in masks:
        for top in (0, side // 2):
            radius, kind = random.integers(4, side // 4), random.integers(1, 3)
            down, across = rows - (top + side // 4), columns - random.integers(radius, side - radius)
            distance = np.hypot(down, across) if CLASSES[kind] == "disc" else np.maximum(abs(down), abs(across))
            mask[distance <= radius] = kind
    return ((masks > 0) + random.normal(0, 0.25, masks.shape))[:, None].astype(np.float32), masks


def train(epochs: int = 8, devices: str = "cpu") -> dict[str, float]:
    """Returns each class's intersection over union, on pictures that training never saw."""
    ac.seed(0)
    session = ac.Session(ac.Sequential(UNet(1, 8, levels=2), layers.Conv2d(8, len(CLASSES), 1)), devices)
    session.fit(
        *pictures(256, 32, seed=0),
        loss=ac.losses.CrossEntropy(),
        optimizer=ac.optim.Adam(ac.optim.CosineAnnealingLR(1e-2, T_max=epochs * 32)),
        epochs=epochs,
        batch_size=8,
        validation=pictures(32, 32, seed=1),
        metrics=[ac.metrics.IoU()],
        patience=3,
        monitor="val_iou",
    )
    confusion = session.evaluate(*pictures(64, 32, seed=2))["confusion"]
    both = confusion.diagonal()
    return dict(zip(CLASSES, both / (confusion.sum(0) + confusion.sum(1) - both), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--devices", default="cpu")
    for name, overlap in train(**vars(parser.parse_args())).items():
        print(f"{name:<12}{overlap:.1%} intersection over union")
