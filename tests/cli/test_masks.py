from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import anyconv as ac

LABELS = np.kron([[0, 1], [2, 0]], np.ones((8, 12))).astype(np.uint8)


def segmenter(weight, classes=None, last=ac.layers.Identity):
    model = ac.Sequential(ac.layers.Conv2d(3, len(weight), 1, bias=False), last())
    model[0].weight.data = np.array(weight)[..., None, None]
    model.metadata.update(
        {"Image.NominalPixelRange": "Normalized_0_1"} | ({"anyconv_classes": classes} if classes else {})
    )
    ac.save(model, "model.onnx", input_shapes=[("batch", 3, 8, 8)])
    Path("photos/deep").mkdir(parents=True)
    Image.fromarray(255 * np.eye(3, dtype=np.uint8)[LABELS]).save("photos/deep/a.bmp")
    return "model.onnx"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((np.eye(3),), LABELS),
        ((np.eye(3), '["0", "128", "255"]'), np.array([0, 128, 255])[LABELS]),
        ((np.eye(3), '["9", "#008000", "#ff0000"]'), np.array([[9, 9, 9], [0, 128, 0], [255, 0, 0]])[LABELS]),
        (([[-2, 2, -2]],), 255 * (LABELS == 1)),
        (([[-2, 2, -2]], None, ac.layers.Sigmoid), 255 * (LABELS == 1)),
    ],
    ids=["indices", "levels", "colours", "one logit", "one probability"],
)
def test_a_mask_has_its_images_size_and_path_and_the_training_masks_values(anyconv, arguments, expected):
    assert anyconv("run", segmenter(*arguments), "photos", "-o", "masks").out == "Masks written to masks: 1.\n"
    assert (np.asarray(Image.open("masks/deep/a.png")) == expected).mean() > 0.98


def test_a_mask_replaces_no_image_and_no_other_mask(anyconv, colour_model):
    model = segmenter(np.eye(3))
    anyconv("run", colour_model(), "photos", "-o", "masks").assert_refused("no segmenter")
    Image.open("photos/deep/a.bmp").save("photos/deep/a.png")
    anyconv("run", model, "photos", "-o", "photos").assert_refused("would replace the image")
    anyconv("run", model, "photos", "-o", "masks").assert_refused("would both be")


def test_a_mask_replaces_an_earlier_runs_but_not_a_true_one(anyconv):
    arguments = "run", segmenter(np.eye(3)), "photos", "-o", "masks"
    assert [anyconv(*arguments).status for _ in range(2)] == [0, 0]
    Image.fromarray(7 * LABELS).save("masks/deep/a.png")
    anyconv(*arguments).assert_refused("not from an earlier run")
    np.testing.assert_array_equal(Image.open("masks/deep/a.png"), 7 * LABELS)
