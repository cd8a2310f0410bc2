"""Trains a small convnet on handwritten digits, then classifies a photo with a pretrained ResNet-18."""

from __future__ import annotations

import json
import math
import statistics
import time
from collections import Counter
from pathlib import Path

import huggingface_hub
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from skimage import data
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import anyconv as ac
from anyconv import layers


def block(in_channels: int, out_channels: int) -> ac.Layer:
    convolution = layers.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return ac.Sequential(convolution, layers.BatchNorm2d(out_channels), layers.ReLU())


def train_on_digits(epochs: int = 12, batch_size: int = 32) -> float:
    digits = load_digits()
    images = digits.images[:, None] / 16
    x, x_test, y, y_test = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    print(f"Training on {len(x)} handwritten digits, with {len(x_test)} held out.")

    ac.seed(0)
    features = ac.Sequential(block(1, 32), block(32, 32), layers.MaxPool2d(2), block(32, 64), layers.MaxPool2d(2))
    session = ac.Session(ac.Sequential(features, layers.Flatten(), layers.Dropout(0.3), layers.Linear(64 * 2 * 2, 10)))
    steps = epochs * math.ceil(len(x) / batch_size)
    optimizer = ac.optim.Adam(lr=lambda step: 3e-3 * (1 - step / steps))
    start = time.perf_counter()
    session.fit(
        x, y, loss=ac.losses.CrossEntropy(), optimizer=optimizer, epochs=epochs, batch_size=batch_size, progress=True
    )
    seconds = time.perf_counter() - start
    accuracy: float = session.evaluate(x_test, y_test)["accuracy"]
    print(f"Held-out accuracy: {accuracy:.1%}, after {seconds:.1f} s of training.\n")
    return accuracy


def prepared(photo: Image.Image) -> NDArray[np.float32]:
    """The middle of the photo at 224 by 224, normalised as the weights expect."""
    side = 0.95 * min(photo.size)
    left, top = (photo.width - side) / 2, (photo.height - side) / 2
    square = photo.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    pixels = (np.asarray(square) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def classify_a_cat() -> None:
    print("Classifying a photo of a cat with a pretrained ResNet-18.")
    try:
        model = ac.models.resnet18(pretrained=True)
        # The weights come without ImageNet's class names; this model's configuration has them.
        config = huggingface_hub.hf_hub_download("microsoft/resnet-50", "config.json")
    except (ac.Error, OSError) as error:
        print(f"This half needs the Hugging Face hub, and cannot run: {error}")
        return
    names = json.loads(Path(config).read_bytes())["id2label"]

    session, x = ac.Session(ac.Sequential(model, layers.Softmax(1))), prepared(Image.fromarray(data.chelsea()))
    probabilities = session.run(x)[0]
    for index in probabilities.argsort()[::-1][:5]:
        print(f"  {probabilities[index]:6.1%}  {names[str(index)]}")

    times = []
    for _ in range(20):
        start = time.perf_counter()
        session.run(x)
        times.append(time.perf_counter() - start)
    print(f"\nOne image takes {statistics.median(times) * 1e3:.1f} ms. The kernels that ran:")
    kernels = Counter((row.op, row.backend, row.algorithm) for row in session.explain(x))
    for (op, backend, algorithm), count in kernels.most_common():
        print(f"  {count:3} x {op:16} {backend:8} {algorithm}")


if __name__ == "__main__":
    train_on_digits()
    classify_a_cat()
