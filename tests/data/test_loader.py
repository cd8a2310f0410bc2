import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
from PIL import Image

import anyconv as ac
from anyconv.data.dataset import InMemory
from anyconv.layers.base.ports import Signature
from anyconv.system.worker_process import CAN_FORK
from anyconv.training.batches import Batching, batches
from anyconv.training.data_parallel.ranks import ALONE
from placements import opencl_device

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 12, 10, 3), np.uint8)
LABELS = np.arange(40) % 2
AUGMENTED = {"random_resized_crop": 8, "flip": True, "color_jitter": (0.4, 0.4, 0.4, 0.1), "mean": 0.5}

forks = pytest.mark.skipif(not CAN_FORK, reason="worker processes need Linux")


def test_a_subset_of_a_set_is_augmented_as_the_set_is():
    def epoch(data):
        source = batches(data, None, Batching(8, network()._signature, 0), "")
        (batch,) = source.epoch(ALONE, np.random.default_rng(0))
        return batch.x[0], batch.y[0]

    subset = torch.utils.data.Subset(
        torch.utils.data.Subset(InMemory(PIXELS, LABELS, **AUGMENTED), range(9, 40)), [4, -1]
    )
    for found, wanted in zip(
        epoch(subset), epoch(InMemory(PIXELS[[13, 39]], LABELS[[13, 39]], **AUGMENTED)), strict=True
    ):
        np.testing.assert_array_equal(found, wanted)


def network():
    ac.seed(0)
    return ac.Sequential(ac.layers.Conv2d(3, 2, 3), ac.layers.AdaptiveAvgPool2d(1), ac.layers.Flatten())


def trained(*data, **options):
    model, loss = network(), ac.losses.CrossEntropy()
    ac.Session(model).fit(*data, loss=loss, optimizer=ac.optim.SGD(0.1), **{"batch_size": 36, "seed": 1} | options)
    return model[0].weight.data


def epochs(data, count, **options):
    source = batches(data, None, Batching(36, Signature("", (), True), **options), "the data")
    try:
        return [list(source.epoch(ALONE, np.random.default_rng(epoch))) for epoch in range(count)]
    finally:
        source.close()


class Samples:
    def __init__(self, sample, length=40):
        self.sample, self.length = sample, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


@pytest.mark.filterwarnings("error")  # as of a step that falls back to the host
@pytest.mark.parametrize("device", [ac.CPUDevice, opencl_device])
def test_bytes_are_normalized_on_the_device_as_numpy_would(device):
    mean, std = np.array([0.2, 0.4, 0.6]), np.array([0.5, 1, 2])
    dataset, x = InMemory(PIXELS, LABELS, mean=mean, std=std), ((PIXELS / 255 - mean) / std).transpose(0, 3, 1, 2)
    assert epochs(dataset, 1)[0][0].x[0].dtype == np.uint8
    found = ac.Session(ac.layers.Identity(), device()).evaluate(dataset, loss=lambda output, _: (output * x).sum())
    assert found["loss"] == pytest.approx((x * x).sum(), rel=1e-5)


def test_a_data_set_trains_as_its_arrays_do():
    x = (PIXELS.transpose(0, 3, 1, 2) / 255 - 0.5) / 2
    np.testing.assert_allclose(trained(InMemory(PIXELS, LABELS, mean=0.5, std=2)), trained(x, LABELS), atol=1e-6)


def test_the_workers_and_a_resumption_change_no_bit(tmp_path):
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"photos/{label}/{index}.jpg")
    photos = ac.data.ImageFolder(tmp_path / "photos", **AUGMENTED)
    expected = trained(photos, epochs=2, num_workers=0)
    trained(photos, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(trained(photos, epochs=2, num_workers=3, checkpoint=tmp_path / "run"), expected)


def test_any_object_with_a_length_and_items_trains_as_its_arrays_do():
    x = PIXELS.transpose(0, 3, 1, 2) / 255
    expected, buffer = trained(x, LABELS), np.empty_like(x[0])

    def in_one_buffer(index):
        buffer[:] = x[index]
        return buffer, int(LABELS[index])

    tensors = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(LABELS))
    for data, workers in ((Samples(in_one_buffer), None), (tensors, 2), (list(zip(x, LABELS, strict=True)), 0)):
        np.testing.assert_array_equal(trained(data, num_workers=workers), expected)


def test_one_thread_reads_the_users_object_unless_asked():
    readers = set()
    epochs(Samples(lambda index: (readers.add(threading.get_ident()) or 0.0, index)), 1)
    assert len(readers) == 1


@forks
def test_workers_draw_other_numbers_for_each_sample_and_epoch_and_the_same_in_each_run():
    data = Samples(lambda index: ([random.random(), np.random.rand(), torch.rand(()).item()], index))
    two, three = (np.vstack([b.x[0] for epoch in epochs(data, 2, num_workers=n) for b in epoch]) for n in (2, 3))
    np.testing.assert_array_equal(two, three)
    assert [len(set(column)) for column in two.T] == [80] * 3


@forks
def test_a_workers_error_or_death_is_raised_and_leaves_no_process():
    pids = np.concatenate([batch.y[0] for batch in epochs(Samples(lambda _: (0.0, os.getpid())), 1, num_workers=2)[0]])
    for pid in set(pids.tolist()):
        with pytest.raises(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)
    assert os.getpid() not in pids
    with pytest.raises(ZeroDivisionError) as caught:
        epochs(Samples(lambda index: (1 / (index - 20), 0)), 1, num_workers=2)
    assert "index - 20" in str(caught.value.__cause__)
    with pytest.raises(ac.Error, match="worker process died"):
        epochs(Samples(lambda _: os.kill(os.getpid(), signal.SIGKILL)), 1, num_workers=2)


@forks
def test_a_signal_to_the_group_neither_ends_a_worker_nor_runs_the_programs_handler_there():
    handled = []

    def signalled(_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
        return 0.0, len(handled)

    before = signal.signal(signal.SIGTERM, lambda *_: handled.append(True))
    try:
        (loaded,) = epochs(Samples(signalled), 1, num_workers=2)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert np.concatenate([batch.y[0] for batch in loaded]).tolist() == [0] * 40


def test_chunks_of_other_types_are_promoted_and_of_other_shapes_name_a_sample():
    ((first, _),) = epochs(Samples(lambda index: (index if index < 16 else index / 2, 0)), 1, num_workers=2)
    assert first.x[0].tolist() == [*range(16), *np.arange(16, 36) / 2]
    with pytest.raises(ac.ShapeError, match="sample 16 of the data"):
        epochs(Samples(lambda index: (np.zeros(1 + index // 16), 0)), 1, num_workers=2)


def test_an_old_opencv_is_named_and_no_image_is_blamed(tmp_path, monkeypatch):
    (tmp_path / "cat").mkdir()
    Image.fromarray(PIXELS[0]).save(tmp_path / "cat/0.jpg")
    monkeypatch.delattr("cv2.IMREAD_COLOR_RGB")
    with pytest.raises(ac.UnsupportedError, match=r"OpenCV 4\.11"):
        ac.data.ImageFolder(tmp_path)[0]


def test_drop_last_leaves_out_the_short_batch():
    x = PIXELS.transpose(0, 3, 1, 2) / 255
    expected = trained(x[:36], LABELS[:36], shuffle=False)
    np.testing.assert_array_equal(trained(x, LABELS, shuffle=False, drop_last=True), expected)
    assert [len(batch.y[0]) for batch in epochs(InMemory(PIXELS, LABELS), 1, drop_last=True)[0]] == [36]
    with pytest.raises(ac.ShapeError, match="leaves nothing"):
        trained(x[:8], LABELS[:8], drop_last=True)


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image.transpose(Image.Transpose.FLIP_TOP_BOTTOM),
        lambda image: np.asarray(image)[::-1],
        lambda image: np.asarray(image)[::-1] / 255,
        lambda image: torch.tensor(np.array(image)).permute(2, 0, 1).flip(1),
        lambda image: torch.tensor(np.array(image)).permute(2, 0, 1).flip(1) / 255,
    ],
    ids=["pillow", "bytes", "floats", "byte tensor", "float tensor"],
)
def test_a_transform_may_give_an_image_in_any_usual_form(transform):
    found = InMemory(PIXELS, LABELS, transform=transform, mean=0.5, std=2)[3][0]
    np.testing.assert_allclose(found, (PIXELS[3, ::-1].transpose(2, 0, 1) / 255 - 0.5) / 2, atol=1e-6)


def test_a_model_records_no_preprocessing_that_a_transform_is_part_of():
    model, dataset = network(), InMemory(PIXELS, LABELS, transform=lambda image: image.resize((5, 5)))
    ac.Session(model).fit(dataset, loss=ac.losses.CrossEntropy(), optimizer=ac.optim.SGD())
    assert model.metadata == {}
