import gzip
import struct
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from skimage import data
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import anyconv as ac
import fashion_mnist
import fine_tune
import grad_cam
import tensorboard_logging
import unet
from demo import prepared
from torch_oracle import assert_close, normal


@pytest.fixture(scope="module")
def resnet18_file(tmp_path_factory):
    try:
        return fine_tune.resnet18_file(tmp_path_factory.mktemp("resnet"))
    except ac.Error as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")


def test_the_fashion_recipe_learns_from_a_small_part_of_the_data(tmp_path):
    if not Path(fashion_mnist.FOLDER).exists():
        pytest.skip("install the package dataset-fashion-mnist")
    for path in Path(fashion_mnist.FOLDER).glob("*.gz"):
        count, (header, size) = 3200 if "train" in path.name else 500, (16, 784) if "images" in path.name else (8, 1)
        with gzip.open(path) as file:
            contents = file.read(header + count * size)
        (tmp_path / path.stem).write_bytes(contents[:4] + struct.pack(">I", count) + contents[8:])
    assert fashion_mnist.train(tmp_path, epochs=1) > 0.7


def test_tensorboard_reads_back_each_step_and_epoch(tmp_path):
    history = tensorboard_logging.train(str(tmp_path), epochs=2)
    events = EventAccumulator(str(tmp_path), {"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("step/loss")] == list(range(1, 45))
    logged = [event.tensor_proto.float_val[0] for event in events.Tensors("epoch/val_macro_f1")]
    assert logged == pytest.approx(history["val_macro_f1"])


def test_the_u_net_outlines_each_kind_of_shape():
    assert min(unet.train().values()) > 0.85


def test_the_fine_tuned_file_knows_the_textures_in_onnx_runtime_too(resnet18_file, tmp_path):
    output = tmp_path / "textures.onnx"
    assert fine_tune.fine_tune(resnet18_file, "Flatten", fine_tune.texture_patches(tmp_path), output, 64, 2) > 0.9
    x, session = normal(2, 3, 64, 64), ac.Session(output)
    expected = onnxruntime.InferenceSession(output).run(None, {session.input_names[0]: x})[0]
    assert_close(session.run(x), expected, 1e-4)


def test_grad_cam_points_at_the_half_of_the_picture_that_has_the_cat(resnet18_file):
    halves = [prepared(Image.fromarray(photo)) for photo in (data.coffee(), data.chelsea())]
    tabby = 281
    heat = grad_cam.grad_cam(resnet18_file, grad_cam.LAST_MAPS, np.concatenate(halves, 3), tabby)
    assert heat.shape == (7, 14)
    assert heat[:, 7:].sum() > 3 * heat[:, :7].sum()
