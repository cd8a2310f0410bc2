"""What the targets do with a data set that has been accepted."""

import functools

import numpy as np

import anyconv as ac
from fuzz.mutators import pick


def options(rng):
    return pick(rng, [{}, {}, {"pad": 2, "crop": 4, "flip": True}, {"resize": 8}, {"resize": (6, 4), "mean": 0.5}])


@functools.cache
def classifier(channels):
    layers = ac.layers
    return ac.Session(ac.Sequential(layers.AdaptiveAvgPool2d(1), layers.Flatten(), layers.Linear(channels, 100)))


LOSS, OPTIMIZER = ac.losses.CrossEntropy(), ac.optim.SGD()


def use(rng, dataset):
    samples = list(dataset)
    assert [label for _, label in samples] == dataset.labels.tolist()
    assert all(image.dtype == np.float32 and np.abs(image).max() <= 1.001 for image, _ in samples)
    if rng.random() < 0.1:
        classifier(len(samples[0][0])).fit(dataset, loss=LOSS, optimizer=OPTIMIZER, batch_size=4, validation=dataset)
