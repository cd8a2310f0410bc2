"""Trains LeNet on handwritten digits, and logs each step and epoch. See them with `tensorboard --logdir runs`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from tensorboard.summary import Writer

import anyconv as ac


def macro_f1(logits: Any, labels: Any) -> float:
    return float(f1_score(labels, logits.argmax(1), average="macro"))


def train(logdir: str, epochs: int = 10) -> dict[str, list[float]]:
    digits = load_digits()
    x, y = (digits.images[:, None] / 16).repeat(4, 2).repeat(4, 3)[..., 2:30, 2:30], digits.target

    with closing(Writer(logdir)) as writer:

        def log_step(step: Mapping[str, Any]) -> None:
            for name in ("loss", "lr"):
                writer.add_scalar(f"step/{name}", step[name], step["step"])

        def log_epoch(history: Mapping[str, Sequence[float]]) -> None:
            for name, series in history.items():
                writer.add_scalar(f"epoch/{name}", series[-1], len(series))

        return ac.Session(ac.models.lenet5()).fit(
            x[:1408],
            y[:1408],
            loss=ac.losses.CrossEntropy(),
            optimizer=ac.optim.AdamW(ac.optim.OneCycleLR(5e-3, epochs * 22), weight_decay={"*.weight": 0.05}),
            epochs=epochs,
            ema=0.9,
            validation=(x[1408:], y[1408:]),
            metrics=[ac.metrics.TopKAccuracy(3), macro_f1],
            patience=3,
            monitor="val_macro_f1",
            mode="max",
            step_callbacks=[log_step],
            callbacks=[log_epoch],
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", default=time.strftime("runs/%Y%m%d-%H%M%S"))
    parser.add_argument("--epochs", type=int, default=10)
    print(f"Best macro F1: {max(train(**vars(parser.parse_args()))['val_macro_f1']):.3f}")
