import io

import numpy as np
import pytest
from PIL import Image, ImageFilter

import anyconv as ac
from anyconv.data.augmentation import Draw, draws

THREE = np.kron(np.array([[0, 1, 2], [2, 0, 1]]), np.ones((20, 20))).astype(np.uint8)
TWO = (THREE == 1).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [0, 128, 0], [255, 0, 0]], np.uint8)


def palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.resize(np.array(colours, np.uint8), 768).tobytes())
    return image


def write(root, files):
    for name, image in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(root / name)
    return root


def folder(root, *masks, **options):
    write(root, {f"images/{index}.png": COLOURS[THREE] for index in range(len(masks))})
    write(root, {f"masks/{index}.png": mask for index, mask in enumerate(masks)})
    return ac.data.SegmentationFolder(root, **options)


VOID = np.where(THREE == 2, 255, THREE).astype(np.uint8)
FORMS = {
    "indices": ([THREE], THREE, ["0", "1", "2"]),
    "palette": ([palette(THREE, COLOURS[::-1])], THREE, ["0", "1", "2"]),
    "levels": ([np.uint8([0, 128, 255])[THREE]], THREE, ["0", "128", "255"]),
    "16 bits": ([THREE.astype(np.uint16)], THREE, ["0", "1", "2"]),
    "colours": ([COLOURS[THREE]], THREE, ["0", "#008000", "#ff0000"]),
    "own palettes": ([palette(THREE, COLOURS), palette(2 - THREE, COLOURS[::-1])], THREE, ["0", "#008000", "#ff0000"]),
    "void": ([VOID], np.where(THREE == 2, -100, THREE.astype(int)), ["0", "1"]),
    "black and white": (
        [TWO * 255, TWO > 0, np.dstack([TWO * 255] * 3), palette(1 - TWO, [255] * 3 + [0] * 3), TWO],
        TWO,
        ["0", "255"],
    ),
    "alpha": ([np.dstack([0 * TWO, 255 * TWO])], TWO, ["0", "255"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_masks_in_every_usual_form_give_labels(tmp_path, form):
    masks, expected, classes = FORMS[form]
    dataset = folder(tmp_path, *masks)
    assert dataset.classes == classes
    for _, labels in dataset:
        np.testing.assert_array_equal(labels, expected)


LINE = np.uint8(abs(np.arange(40)[:, None] - 0.3 * np.arange(60) - 9) < 0.8)


def blurred(mask, radius):
    return Image.fromarray(mask * 255).filter(ImageFilter.GaussianBlur(radius))


def as_jpeg(mask, quality):
    Image.fromarray(mask).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def with_stray(value):
    mask = TWO * 255
    mask[0, 0] = value
    return mask


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(blurred(TWO, 1), TWO), (blurred(LINE, 0.4), LINE), *((as_jpeg(TWO * 255, q), TWO) for q in (75, 95, 100))],
)
def test_a_mask_with_soft_edges_has_two_classes(tmp_path, mask, expected):
    dataset = folder(tmp_path, mask)
    assert dataset.classes == ["0", "255"]
    assert (dataset[0][1] == expected).mean() > 0.99


@pytest.mark.parametrize(
    "mask",
    [
        with_stray(1),
        with_stray(3),
        with_stray(128),
        as_jpeg(np.uint8([0, 128, 255])[THREE], 75),
        LINE * 64 + LINE[::-1] * 128,
    ],
)
def test_values_that_may_be_noise_are_refused(tmp_path, mask):
    with pytest.raises(ac.ModelError, match=r'1\.png" has the values .* may be no classes'):
        folder(tmp_path, TWO * 255, mask)


def test_indices_in_a_jpeg_are_refused(tmp_path):
    with pytest.raises(ac.ModelError, match=r'a\.jpg" is a JPEG'):
        ac.data.SegmentationFolder(write(tmp_path, {"images/a.png": TWO, "masks/a.jpg": THREE}))


def test_lines_and_random_labels_are_classes(tmp_path):
    lines, random = (
        np.where(TWO, 255, LINE).astype(np.uint8),
        np.random.default_rng(0).integers(0, 30, TWO.shape, np.uint8),
    )
    np.testing.assert_array_equal(folder(tmp_path / "a", lines)[0][1], np.where(TWO, -100, LINE.astype(int)))
    np.testing.assert_array_equal(folder(tmp_path / "b", random)[0][1], random)
    assert folder(tmp_path / "c", TWO * 255, with_stray(1), classes=["road", "crack"])[1][1][0, 0] == 1


def test_names_may_differ_in_case_extension_and_ending_and_strays_are_passed_over(tmp_path):
    pairs = {"A.JPG": "a.png", "b.jpeg": "b_mask.gif", "c.v1.png": "c.v1.jpg.png", "deep/d.bmp": "Deep/D.tif"}
    for label, (image, mask) in enumerate(pairs.items()):
        write(tmp_path, {f"Images/{image}": TWO, f"Masks/{mask}": 0 * TWO + label})
    write(tmp_path, {"Masks/unused.png": TWO})
    for name in ("Images/.DS_Store", "Images/Thumbs.db", "Masks/._a.png", "Masks/a.txt", "README"):
        (tmp_path / name).write_text("stray")
    assert [labels[0, 0] for _, labels in ac.data.SegmentationFolder(tmp_path)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images/b.png": TWO}, r'no mask in .* for ".*b\.png"'),
        ({"masks/a.png": TWO[:9]}, r'a\.png" is 9x60, but its image .*a\.jpg" is 40x60'),
        ({"masks/a.bmp": TWO}, r'a\.jpg" has several masks'),
        ({"masks/A_mask.png": TWO}, r'a\.jpg" has several masks'),
        ({"images/a.bmp": TWO}, "fits both"),
        (
            {"masks/a.png": np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)},
            r"a\.png.*no map of classes",
        ),
    ],
)
def test_a_missing_or_mismatched_mask_is_named_at_once(tmp_path, files, message):
    with pytest.raises(ac.Error, match=message):
        ac.data.SegmentationFolder(write(tmp_path, {"images/a.jpg": TWO, "masks/a.png": TWO} | files))


@pytest.mark.parametrize(
    "options",
    [
        {"random_resized_crop": 48, "scale": (0.3, 1), "flip": True},
        {"resize": 70, "crop": 48, "flip": True},
        {"resize": 50, "pad": 9, "crop": 48},
        {"transform": lambda image, mask: (image.rotate(90, expand=True), mask.rotate(90, expand=True))},
    ],
    ids=lambda options: ", ".join(options),
)
def test_a_mask_moves_with_its_image(tmp_path, options):
    dataset = folder(tmp_path, THREE, **options)
    for draw in [None, *map(Draw._make, draws(np.random.default_rng(0), 6).tolist())]:
        image, labels = dataset._prepared((0, draw))
        shown = np.abs(image[..., None, :] - COLOURS.astype(int)).sum(-1).argmin(-1)
        assert (shown == labels)[labels >= 0].mean() > 0.97
        assert not image[labels < 0].any()  # the padding


def test_other_sets_take_the_labels_of_the_training_data(tmp_path):
    levels, model = np.uint8([0, 128, 255]), ac.layers.Conv2d(3, 3, 1)
    model.weight.data, model.bias.data = np.array([[0, 0, 0], [0, 9, 0], [9, 0, 0]])[..., None, None], [1, 0, 0]
    session, options = ac.Session(model), {"loss": ac.losses.CrossEntropy(), "optimizer": ac.optim.SGD(0)}
    train, test = (
        folder(tmp_path / "train", levels[THREE]),
        folder(tmp_path / "test", levels[THREE] & 255 * (THREE != 1).astype(np.uint8)),
    )
    assert session.fit(train, validation=test, **options)["val_accuracy"] == [2 / 3]
    assert session.evaluate(test)["confusion"].tolist() == [[800, 800, 0], [0, 0, 0], [0, 0, 800]]
    session.fit(test, **options)
    assert model.metadata["anyconv_classes"] == '["0", "128", "255"]'
    with pytest.raises(ac.ModelError, match=r'0\.png" has the values "64", which the training data lacks'):
        session.fit(train, validation=folder(tmp_path / "odd", TWO * 64), **options)
