"""Writes a small file of each format into a folder named after this release: `python tests/stored/write.py`.

Every later release must open them, so the files of one that is out never change. A new format gets a new folder.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import anyconv as ac
from anyconv import cli
from anyconv.data.dataset import InMemory

X, Y = np.sin(np.arange(6 * 3 * 4 * 4)).reshape(6, 3, 4, 4).astype(np.float32), np.arange(6) % 2
ONE = np.ones((1, 1))


def convnet(nn):
    """Of anyconv's layers or PyTorch's."""
    return nn.Sequential(nn.Conv2d(3, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2))


def known_weights():
    shapes = {name: array.shape for name, array in convnet(ac.layers).state_dict().items()}
    weights = {name: (1 + np.arange(np.prod(shape)).reshape(shape) % 5) / 8 for name, shape in shapes.items()}
    return weights | {"1.num_batches_tracked": np.array(7)}


def fit_convnet(model, epochs, path, **options):
    options |= {"loss": ac.losses.CrossEntropy(), "optimizer": ac.optim.Adam(0.01), "batch_size": 3}
    return ac.Session(model).fit(X, Y, epochs=epochs, checkpoint=path, **options)


def fit_one_weight(model, epochs, path, **options):
    """The gradient is always -1, so the steps are 1, 1.5, 1.75 and so on. The validation wants the weight at 1."""
    options = {"optimizer": ac.optim.SGD(1, momentum=0.5), "validation": (ONE, ONE), "patience": 9, **options}
    return ac.Session(model).fit(ONE, 100 * ONE, loss=ac.losses.L1(), epochs=epochs, checkpoint=path, **options)


def write_pictures(folder):
    for colour in ("blue", "red"):
        (folder / colour).mkdir()
        for number in range(2):
            Image.new("RGB", (8 + number, 6), colour).save(folder / colour / f"{number}.png")


def fit_two_stages(epochs, path):
    """The weight rises towards 100, and then falls towards -100. A callback halves the rate after each epoch."""
    model = ac.layers.Linear(1, 1, bias=False)
    model.weight.data = [[0]]
    for target, optimizer, end in ((100, ac.optim.Adagrad(8, eps=0), 1), (-100, ac.optim.SGD(1, momentum=0.5), epochs)):

        def halve(history, optimizer=optimizer):
            optimizer.lr /= 2

        options = {"loss": ac.losses.L1(), "optimizer": optimizer, "validation": (ONE, 7 * ONE), "patience": 9}
        history = ac.Session(model).fit(ONE, target * ONE, epochs=end, callbacks=[halve], checkpoint=path, **options)
    return model.weight.data.item(), history


def fit_each_kind_of_data(path, folder, shift=0):
    """A stage for each, so that the file has each kind of fingerprint. The arrays are too large to be hashed whole."""
    for index, name in enumerate(("a", "b")):
        (folder / name).mkdir(parents=True)
        (folder / name / "0.ppm").write_bytes(b"P6 1 1 255 " + bytes([index, 2, 3]))
    pixels = np.resize(np.arange(251, dtype=np.uint8) + shift, (2, 850, 850, 3))
    kinds = [(pixels.transpose(0, 3, 1, 2), Y[:2]), (InMemory(pixels, Y[:2], crop=1),), (ac.data.ImageFolder(folder),)]
    model = ac.Sequential(ac.layers.Conv2d(3, 2, 1, stride=850), ac.layers.Flatten())
    model.freeze("0.weight")  # so that one stage's file refers to another's
    session = ac.Session(model)
    options = {"loss": ac.losses.CrossEntropy(), "optimizer": ac.optim.SGD(), "checkpoint": path}
    return [session.fit(*data, epochs=epochs, **options) for epochs, data in enumerate(kinds, 1)]


def write_staged_checkpoints(folder):
    fit_two_stages(3, folder / "two_stages.checkpoint")
    with tempfile.TemporaryDirectory() as pictures:
        fit_each_kind_of_data(folder / "fingerprints.checkpoint", Path(pictures))


def write(folder):
    write_staged_checkpoints(folder)
    model = convnet(ac.layers)
    model.load_state_dict(known_weights())
    model.metadata["author"] = "anyconv's tests"
    ac.save(model, folder / "convnet.safetensors")
    ac.save(model, folder / "convnet.onnx", input_shapes=[("batch", 3, 4, 4)])
    fit_convnet(model, 2, folder / "convnet.checkpoint", seed=5)
    fit_convnet(ac.load(folder / "convnet.onnx"), 2, folder / "loaded.checkpoint", seed=5)

    model = ac.layers.Linear(1, 1, bias=False)
    model.weight.data = [[0]]
    fit_one_weight(model, 2, folder / "one_weight.checkpoint", seed=5)
    fit_one_weight(model, 3, folder / "one_weight.checkpoint", validation=None, monitor="loss", patience=None)
    fit_one_weight(model, 4, folder / "one_weight.checkpoint")
    fit_one_weight(model, 5, folder / "one_weight.checkpoint")

    with tempfile.TemporaryDirectory() as pictures:
        write_pictures(Path(pictures))
        options = ["--model", str(folder / "convnet.onnx"), "--mean", "0.5", "--std", "0.25", "--lr", "0.01"]
        cli.main(["train", pictures, "-o", f"{pictures}/colours.onnx", *options])
        shutil.copy(f"{pictures}/colours.onnx", folder)


if __name__ == "__main__":
    (release := Path(__file__).with_name(ac.__version__.rpartition(".")[0])).mkdir()
    write(release)
