"""Runs of `fit` that test_mpi.py makes both alone and under mpiexec. As a script: FOLDER CASE..."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import anyconv as ac
from anyconv import layers
from anyconv.data.dataset import InMemory
from anyconv.training.data_parallel import all_reduce
from anyconv.training.trainer import Trainer

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((29, 2, 6, 6), np.float32), RANDOM.integers(3, size=29)  # 4 batches of 7, and one of 1


def smooth(comm):
    ac.seed(0 if comm is None else comm.rank)  # only rank 0's weights count
    return ac.Sequential(
        layers.Conv2d(2, 4, 3), layers.Tanh(), layers.AvgPool2d(2), layers.Flatten(), layers.Linear(16, 3)
    )


def fit(comm, model=None, data=(X, Y), devices="cpu", **options):
    model = smooth(comm) if model is None else model
    usual = {"loss": ac.losses.CrossEntropy(), "optimizer": ac.optim.SGD(0.05, 0.9), "epochs": 4, "batch_size": 7}
    history = ac.Session(model, devices).fit(*data, comm=comm, seed=comm.rank if comm else 0, **usual | options)
    return {name: np.ravel(values).tolist() for name, values in {**history, **model.state_dict()}.items()}


def cpu(comm, folder):
    return fit(comm, validation=(X[:4], Y[:4]), progress=True)


def opencl(comm, folder):
    model = smooth(comm)
    model[1] = ac.Sequential(layers.BatchNorm2d(4), layers.Tanh())
    return fit(comm, model, (X[:14], Y[:14]), devices="opencl")


def weighted(comm, folder):
    """Some ranks get only labels that are ignored."""
    labels, first = np.where(np.arange(29) % 7 > 3, -100, Y), ac.losses.CrossEntropy(weight=[1, 2, 5])
    second = ac.losses.MSE(reduction="sum")

    def loss(output, target):
        return first(output, target) + 0.01 * second(output, output * 0) + 0.1 * abs(output).mean()

    optimizer = ac.optim.SGD(0.05, clip_norm=0.5)
    return fit(comm, data=(X, labels), loss=loss, optimizer=optimizer, shuffle=False, validation=(X, labels))


def accumulated(comm, folder):
    """With the other options of a recipe. The last batch of the validation data leaves ranks idle."""
    loss, metrics = ac.losses.CrossEntropy(weight=[1, 2, 5]), {"mine": lambda scores, y: scores[y == 1].std()}
    options = {"validation": (X[:8], Y[:8]), "metrics": metrics | {"iou": ac.metrics.IoU()}, "ema": 0.5}
    stop = [lambda step: step["step"] == 4] * (comm is None or comm.rank == 1)
    return fit(comm, loss=loss, accumulate=3, step_callbacks=stop, **options)


def augmented(comm, folder):
    """An image gets the same crop and flip on any rank."""
    pixels = (40 * abs(X)).astype(np.uint8).transpose(0, 2, 3, 1)
    dataset, loss = InMemory(pixels, Y, pad=2, crop=6, flip=True), ac.losses.CrossEntropy(weight=[1, 2, 5])
    return fit(comm, data=(dataset,), loss=loss, validation=dataset, epochs=2)


def stream(comm, folder):
    """Only the last rank's callback asks to stop."""
    is_last = comm is None or comm.rank == comm.size - 1
    stop = [lambda history: is_last and len(history["loss"]) == 2]
    return fit(comm, data=([(X[:8], Y[:8]), (X[8:10], Y[8:10])],), callbacks=stop)


def statistics(comm, folder):
    """The last batch has one sample, so some ranks are idle."""
    model = smooth(comm)
    model[1] = ac.Sequential(layers.BatchNorm2d(4, momentum=None), layers.Tanh(), layers.Dropout(0.25))
    return fit(comm, model, validation=(X[:5], Y[:5]), epochs=2)


class Mixing(ac.Layer):
    def __init__(self, body):
        self.body, self.conv, self.norm = body, layers.Conv2d(2, 3, 6), layers.BatchNorm1d(3)
        self.rnn, self.head, self.offset = layers.LSTM(6, 3), layers.Linear(3, 3), ac.Parameter(np.ones((1, 3)))
        self.centre = Centre()

    def forward(self, x):
        return self.body(self, x, ac.ops.tanh(self.conv(x)).flatten(1))


class Centre(ac.Layer):
    def forward_propagation(self, x):
        return x - x.mean(0)

    def backward_propagation(self, grad):
        return grad - grad.mean(0)


def dice(output, labels):
    chances, truths = ac.ops.softmax(output, 1), labels[:, None] == np.arange(3)
    return 1 - 2 * (chances * truths).sum() / (chances.sum() + truths.sum())


def contrastive(output, labels):
    return (-ac.ops.log_softmax(output @ output.transpose(0, 1), 1) * (labels[:, None] == labels)).mean()


def plain(self, x, features):
    return features


# For each, what the model does with its input and its features, and the loss.
MIXINGS = {
    "dice": (plain, dice),
    "summed": (plain, lambda output, _: 0.1 * (output**2).sum()),
    "over the batch size": (plain, lambda output, _: (output**2).sum() / output.shape[0]),
    "by position": (plain, lambda output, _: (output[:, 0] * np.arange(output.shape[0])).mean() + output[0, 1]),
    "contrastive": (plain, contrastive),
    "covariance": (plain, lambda output, _: ((output.transpose(0, 1) @ output) ** 2).mean() * 0.1),
    "softmax over the batch": (lambda self, x, features: 3 * ac.ops.softmax(features, 0) + features, None),
    "mixup": (lambda self, x, features: 0.7 * features + 0.3 * features[::-1], None),
    "numpy": (lambda self, x, features: self.head(self.centre(features)), None),
    "noise": (lambda self, x, features: features + ac.ops.randn_like(features), None),
    "beside a normalization": (lambda self, x, features: (features + self.offset) * self.norm(features), None),
    "two batches": (lambda self, x, f: self.norm(ac.ops.cat([f, f * f]))[x.shape[0] :], None),
    "sequence": (lambda self, x, features: self.head(self.rnn(x[:, 0].transpose(0, 1))[0]).mean(0), None),
    "samples as steps": (lambda self, x, features: self.rnn(x[:, 0, :1])[0][:, 0], None),
}


def mixings(comm, folder):
    """Batches of 7 and 2: with three ranks, the second leaves one idle and the others one sample each."""
    found = {}
    for name, (body, loss) in MIXINGS.items():
        ac.seed(0)
        options = {"loss": loss or ac.losses.CrossEntropy(), "epochs": 1, "validation": (X[:3], Y[:3])}
        found |= {f"{name}: {key}": each for key, each in fit(comm, Mixing(body), (X[:9], Y[:9]), **options).items()}
    return found


def killed(comm, folder):
    def die(history):
        if len(history["loss"]) == 2 and comm.rank == 1:
            comm.Recv(np.empty(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        elif len(history["loss"]) == 2 and comm.rank == 0:  # which has written the checkpoint
            comm.Send(np.empty(1), 1)

    fit(comm, checkpoint=folder / "checkpoint", callbacks=[die])


def resumed(comm, folder):
    epochs = []
    return {**fit(comm, checkpoint=folder / "checkpoint", callbacks=[epochs.append]), "epochs": [len(epochs)]}


def failures(comm, folder):
    def fail_last(_):
        if comm.rank == comm.size - 1:
            raise OSError("the disk is full")

    (folder / "damaged").write_text("no checkpoint")
    for name in ("a", "b"):
        (own := folder / f"photos-{comm.rank}" / name).mkdir(parents=True)
        Image.new("RGB", (4, 4), (comm.rank, 0, 0)).save(own / "0.bmp")
    mistakes = {
        "folder": {"data": (ac.data.ImageFolder(own.parent),)},
        "inputs": {"data": (X + comm.rank, Y)},
        "held out": {"validation": (X, np.where(np.arange(29) == 28, comm.rank, Y))},
        "shards": {"data": ([(X[:7], Y[:7]), (X[:7], np.full(7, comm.rank))],)},
        "label": {"data": (X, np.where(np.arange(29) == 13, 9, Y)), "shuffle": False},
        "callback": {"callbacks": [fail_last]},
        "argument": {"batch_size": 0 if comm.rank == 1 else 7},
        "checkpoint": {"checkpoint": folder / "damaged"},
        "length": {"data": (X[: 28 - comm.rank], Y[: 28 - comm.rank])},
        "rate": {"optimizer": ac.optim.SGD(0.5 if comm.rank else 0.25)},
        "validation": {"validation": (X, np.where(np.arange(29) == 13, 8, Y))},
        "model": {"model": ac.Sequential(layers.Flatten(), layers.Linear(72, 3 + comm.rank))},
    }
    found = {}
    for name, options in mistakes.items():
        try:
            fit(comm, **options)
        except (ac.Error, OSError) as error:
            found[name] = str(error)
    return found


def rerun(comm, folder):
    """Two stages, run twice. A callback halves the rate and stops the first."""
    path = folder / f"rerun-{comm is None}"
    for epochs in (4, 5):
        model, optimizer = smooth(comm), ac.optim.SGD(0.05, 0.9)

        def halve(history, optimizer=optimizer):
            optimizer.lr /= 2
            return len(history["loss"]) == 2

        model.freeze("0.*")
        fit(comm, model, optimizer=optimizer, epochs=3, checkpoint=path, callbacks=[halve])
        first = {f"first {name}": array.tolist() for name, array in model.state_dict().items()}
        model.unfreeze()
        found = fit(comm, model, optimizer=optimizer, epochs=epochs, checkpoint=path, callbacks=[halve])
    return found | first


def share(comm, folder):
    session = ac.Session(smooth(comm))
    with mock.patch.object(Trainer, "fit", autospec=True, side_effect=Trainer.fit) as spy:
        session.fit(X, Y, loss=ac.losses.CrossEntropy(), optimizer=ac.optim.SGD(), comm=comm)
    return spy.call_args.args[0].runner.placement.settings.threads


if __name__ == "__main__":
    from mpi4py import MPI

    all_reduce._BUCKET_FLOATS = 20  # so that this small model fills several
    folder, comm = Path(sys.argv[1]), MPI.COMM_WORLD
    for case in sys.argv[2:]:
        (folder / f"{case}-{comm.rank}.json").write_text(json.dumps(globals()[case](comm, folder)))
