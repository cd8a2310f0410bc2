"""Checks against torchvision, Albumentations, MONAI and timm. `make libraries` runs them, on PyPI's own PyTorch."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import monai
import numpy as np
import pytest
import timm
import torch
import torchvision
from albumentations.pytorch import ToTensorV2
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import anyconv as ac
from anyconv.data.dataset import InMemory
from data.test_loader import epochs
from data.test_segmentation import COLOURS, THREE, folder
from torch_oracle import assert_close, normal
from training.test_losses import compare

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 12, 10, 3), np.uint8)
PRETRAINED = {
    "mobilenet_v3_small": "mobilenetv3_small_100.lamb_in1k",
    "mobilenet_v3_large": "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "convnext_atto": "convnext_atto.d2_in1k",
    "convnext_tiny": "convnext_tiny.fb_in1k",
}


@pytest.mark.parametrize("name", PRETRAINED)
def test_a_pretrained_model_is_timms(name):
    x, theirs = normal(2, 3, 64, 96), timm.create_model(PRETRAINED[name], pretrained=True).eval()
    assert_close(ac.Session(getattr(ac.models, name)(pretrained=True)).run(x), theirs(torch.tensor(x)), 1e-4)


@pytest.mark.parametrize(
    "transform",
    [
        v1.Compose([v1.RandomVerticalFlip(1), v1.ToTensor(), v1.Normalize(0.5, 2)]),
        v2.Compose([v2.ToImage(), v2.RandomVerticalFlip(1), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [2])]),
        A.Compose([A.VerticalFlip(p=1), A.Normalize(0.5, 2)]),
        A.Compose([A.VerticalFlip(p=1), A.Normalize(0.5, 2), ToTensorV2()]),
    ],
)
def test_their_transforms_apply(transform):
    found = InMemory(PIXELS, np.zeros(1), transform=transform)[0][0]
    np.testing.assert_allclose(found, (PIXELS[0, ::-1].transpose(2, 0, 1) / 255 - 0.5) / 2, atol=1e-6)


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomResizedCrop(32, (0.3, 1)), v2.RandomHorizontalFlip(), v2.RandomRotation(30)]),
        A.Compose([A.RandomResizedCrop((32, 32), (0.3, 1)), A.HorizontalFlip(), A.Rotate(30)]),
    ],
)
def test_their_transforms_move_a_mask_with_its_image_differently_each_time_and_alike_in_each_run(tmp_path, transform):
    dataset = folder(tmp_path, *[THREE] * 36, transform=transform)
    first, again = ([batch for (batch,) in epochs(dataset, 2, num_workers=count)] for count in (2, 3))
    images, labels = (np.concatenate([batch[half][0] for batch in first]) for half in (0, 1))
    assert (np.abs(images[..., None, :] - COLOURS.astype(int)).sum(-1).argmin(-1) == labels).mean() > 0.96
    assert len({image.tobytes() for image in images}) == 72
    np.testing.assert_array_equal(first[1].x, again[1].x)


def test_torchvisions_image_folder_is_data(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        Image.fromarray(PIXELS[0]).save(tmp_path / name / "0.png")
    session = ac.Session(ac.layers.Flatten())
    sets = torchvision.datasets.ImageFolder(tmp_path, v1.ToTensor()), ac.data.ImageFolder(tmp_path, classes="ab")
    theirs, ours = (session.evaluate(each, loss=ac.losses.CrossEntropy())["loss"] for each in sets)
    assert ours == pytest.approx(theirs)


@pytest.mark.parametrize("options", [{}, {"batch": True}, {"include_background": False}], ids=str)
def test_dice_is_monais(options):
    logits, labels = normal(2, 3, 4, 5), np.arange(40).reshape(2, 4, 5) % 3
    theirs = monai.losses.DiceLoss(softmax=True, to_onehot_y=True, **options)
    compare(ac.losses.Dice(**options), lambda y, t: theirs(y, t[:, None]), logits, labels)
    compare(ac.losses.Dice(**options), monai.losses.DiceLoss(sigmoid=True, **options), logits, 1.0 * (logits[::-1] > 0))


def test_the_focal_losses_are_torchvisions_and_monais():
    logits, target = 3 * normal(6, 5), np.random.default_rng(0).random((6, 5))
    compare(ac.losses.BinaryFocal(), lambda y, t: torchvision.ops.sigmoid_focal_loss(y, t).mean(), logits, target)
    theirs = monai.losses.FocalLoss(use_softmax=True, to_onehot_y=True, reduction="none")
    compare(ac.losses.Focal(), lambda y, t: theirs(y, t[:, None]).sum(1).mean(), logits, np.arange(6) % 5)
