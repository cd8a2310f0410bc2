"""Trains a small convnet on Fashion-MNIST. On Debian, `apt install dataset-fashion-mnist` brings the data."""

from __future__ import annotations

import argparse
import math
import time
from typing import Any

import anyconv as ac

FOLDER = "/usr/share/datasets/fashion-mnist"
MEAN, STD = 0.286, 0.353
EPOCHS, BATCH_SIZE, PEAK_RATE, WEIGHT_DECAY, LABEL_SMOOTHING = 4, 64, 4e-3, 0.05, 0.1


def network(nn: Any = ac.layers) -> Any:
    """`torch.nn` has the same names, and gives the same network."""
    layers = []
    for inputs, outputs in ((1, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(128 * 4 * 4, 10))


def train(
    folder: str = FOLDER, epochs: int = EPOCHS, devices: str = "cpu", precision: str = "fp32", seed: int = 0
) -> float:
    """Returns the accuracy on the test images, which nothing is chosen by."""
    training, test = (ac.data.MNIST(folder, train=part, mean=MEAN, std=STD) for part in (True, False))
    ac.seed(seed)
    session = ac.Session(network(), devices, precision=precision)
    rate = ac.optim.OneCycleLR(PEAK_RATE, total_steps=epochs * math.ceil(len(training) / BATCH_SIZE))
    session.fit(
        training,
        loss=ac.losses.CrossEntropy(label_smoothing=LABEL_SMOOTHING),
        optimizer=ac.optim.AdamW(rate, weight_decay=WEIGHT_DECAY),
        epochs=epochs,
        batch_size=BATCH_SIZE,
    )
    return float(session.evaluate(test)["accuracy"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=FOLDER, help="where the four IDX files are")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--seed", type=int, default=0)
    start = time.perf_counter()
    print(f"Test accuracy: {train(**vars(parser.parse_args())):.2%}, in {time.perf_counter() - start:.0f} s.")
