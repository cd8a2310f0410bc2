import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import anyconv as ac
from anyconv.cli import training as command
from anyconv.cli.splits import split
from anyconv.system.files import atomic_write
from anyconv.training.checkpoints import checkpoint

CLASSES = {"$red_$ <b>": (200, 40, 40), "bleu foncé": (40, 40, 200)}
QUICK = ("--epochs", 4, "--batch-size", 4, "--lr", 0.01, "--mean", 0.5, "--std", 0.25)


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    for name, colour in CLASSES.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        (tmp_path / "photos" / name / ".DS_Store").write_text("stray")
        for index in range(10):
            pixels = colour + random.integers(-40, 40, (20 + index, 30, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "photos" / name / f"{index}.png")
    return "photos"


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_trained_file_names_images_with_no_flags(anyconv, colour_model, photos, channels_last):
    start = colour_model(channels_last=channels_last)
    done = anyconv("train", photos, "-o", "mine.onnx", "--model", start, *QUICK, "--json")
    assert (done.status, done.err) == (0, "")
    assert (done.json["trained_on"], done.json["confusion"]) == (16, [[2, 0], [0, 2]])
    assert sorted(path.name for path in Path().glob("mine*")) == ["mine.onnx", "mine.training.png"]
    assert len(Image.open("mine.training.png").getcolors(1 << 20)) > 20

    named = anyconv("run", "mine.onnx", photos, "--json")
    assert named.err == ""
    assert [each["top"][0]["class"] for each in named.json["pictures"]] == [n for n in CLASSES for _ in range(10)]

    Image.new("RGB", (9, 9), (255, 0, 51)).save("plain.png")
    anyconv("run", "mine.onnx", "plain.png", "-o", "out.npy")
    x = np.broadcast_to(np.float32([2, -2, -1.2])[:, None, None], (1, 3, 14, 14))
    expected = onnxruntime.InferenceSession("mine.onnx").run(["logits"], {"image": x})[0]
    np.testing.assert_allclose(np.load("out.npy"), expected, 1e-4)


def test_a_killed_run_resumes_to_the_same_file_but_not_with_other_options(anyconv, colour_model, photos, monkeypatch):
    arguments, save, saved = ["train", photos, "--model", colour_model(), *QUICK, "-o"], checkpoint.save, []
    history = anyconv(*arguments, "whole.onnx", "--json").json["history"]

    def save_until_killed(*details):
        save(*details)
        saved.append(details[-1].epochs)
        if len(saved) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save", save_until_killed)
    Path("resumed.onnx").write_text("earlier")
    killed = anyconv(*arguments, "resumed.onnx")
    (kept,) = Path().glob("*.checkpoint")
    assert (killed.status, killed.err) == (130, f"anyconv: Interrupted. The same command resumes from {kept}.\n")
    assert Path("resumed.onnx").read_text() == "earlier"
    unfinished = atomic_write(kept)  # as if it had been killed in the middle of the next one
    unfinished.__enter__()
    assert f"Starting afresh, since {kept}" in anyconv(*arguments, "resumed.onnx", "--epochs", 1).err
    resumed = anyconv(*arguments, "resumed.onnx", "--json")
    assert (resumed.err, resumed.json["history"]) == (f"Resuming from {kept} after epoch 2 of 4.\n", history)
    assert list(Path().glob("*.checkpoint*")) == []
    assert saved == [1, 2, 1, 3, 4]
    assert Path("resumed.onnx").read_bytes() == Path("whole.onnx").read_bytes()


def test_the_default_rates_resume_no_run_with_a_given_one_but_an_earlier_releases(
    anyconv, colour_model, photos, monkeypatch
):
    arguments, save = ["train", photos, "--model", colour_model(), "--epochs", 2, "-o", "mine.onnx"], checkpoint.save
    named = command._checkpoint_path

    def save_and_stop(*details):
        save(*details)
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save", save_and_stop)
    anyconv(*arguments, "--lr", 0.0003)
    with monkeypatch.context() as patch:
        patch.setattr(command, "_checkpoint_path", lambda *details: named(*details[:-1], 3e-4))
        anyconv(*arguments, "--seed", 1)
    assert "Resuming" not in anyconv(*arguments).err
    assert "Resuming" in anyconv(*arguments, "--seed", 1).err


def test_fine_tuning_is_kept_where_the_backbone_is_blind_and_the_score_is_from_before_the_refit(anyconv, photos):
    random = np.random.default_rng(0)
    for name, colour in CLASSES.items():
        for index in range(40):
            pixels = np.add(colour, [0, random.integers(100), 0]) + random.integers(9, size=(8, 8, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(photos, name, f"{index}.png"))
    green = ac.layers.Conv2d(3, 1, 1, bias=False)
    green.weight.data = np.reshape([0, 1, 0], (1, 3, 1, 1))
    ac.save(ac.Sequential(green, ac.layers.Tanh()), "green.onnx", input_shapes=[("batch", 3, 8, 8)])
    arguments = ["train", photos, "-o", "mine.onnx", "--model", "green.onnx", *QUICK, "--lr", 0.05, "--hold-out", 0.3]
    lines = anyconv(*arguments).out.splitlines()
    assert lines[2].startswith("Fine-tuning did best after epoch")
    assert lines[3:5] == [
        "Of the 24 that were held out, it got 100.0% right at that point.",
        "The saved model has another head, fitted on those too, so only new images can score it.",
    ]
    assert ac.Session("mine.onnx").evaluate(ac.data.ImageFolder(photos, mean=0.5, std=0.25))["accuracy"] == 1


def test_an_existing_split_is_kept_and_a_wrecked_backbone_gives_way_to_the_probe(anyconv, colour_model, photos):
    shutil.copytree(photos, "split/Train")
    shutil.copytree(photos, "split/val")
    for path in Path("split/Train").glob("*/*.png"):
        Image.open(path).rotate(180).save(path)
    for source, name in zip(CLASSES, reversed(CLASSES), strict=True):  # so that certainty does not pay
        shutil.copy(Path(photos, source, "0.png"), Path("split/val", name, "mislabelled.png"))
    start = colour_model()
    done = anyconv("train", "split", "-o", "mine.onnx", "--model", start, "--lr", 1000, "--epochs", 1, "--json").json
    assert [done[key] for key in ("trained_on", "confusion", "best_epoch", "refitted")] == [
        20,
        [[10, 1], [1, 10]],
        0,
        False,
    ]
    np.testing.assert_array_equal(ac.load("mine.onnx").state_dict()["backbone.mix.weight"].squeeze(), np.eye(3))


@pytest.mark.parametrize("names", [("training_set", "test_set"), ("seg_train", "seg_val"), ("train2017", "val2017")])
def test_no_validation_image_is_trained_on_even_as_a_copy(anyconv, photos, names):
    training, validation = (Path("data", name) for name in names)
    shutil.copytree(photos, training)
    for name in CLASSES:
        (validation / name).mkdir(parents=True)
        shutil.copy(training / name / "3.png", validation / name / "renamed.png")
    found = split(Path("data"), None, 0.2, np.random.default_rng(0))
    assert (found.source, len(found.validation.paths)) == (validation, 2)
    assert sorted(path.stem for path in found.training.paths) == sorted("012456789" * 2)


def test_no_copy_of_a_held_out_image_is_trained_on(anyconv, photos):
    for path in list(Path(photos).glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    *parts, _ = split(Path(photos), None, 0.2, np.random.default_rng(0))
    training, held_out = ({path.read_bytes() for path in part.paths} for part in parts)
    assert (len(training & held_out), len(training | held_out)) == (0, 20)


@pytest.mark.parametrize(("inner", "named"), [("val/bleu foncé", "val"), ("bleu foncé/Test", "bleu foncé/Test")])
def test_a_validation_folder_among_the_training_images_is_refused(anyconv, photos, inner, named):
    Path(photos, inner).mkdir(parents=True)
    Path(photos, "bleu foncé/0.png").rename(Path(photos, inner, "0.png"))
    anyconv("train", photos, "-o", "m.onnx").assert_refused(f'"{Path(photos, named)}" lies among the training')


def test_classes_may_be_called_as_parts_are(anyconv, photos):
    for old, new in zip(CLASSES, ("freight train", "valid"), strict=True):
        Path(photos, old).rename(Path(photos, new))
    found = split(Path(photos), None, 0.2, np.random.default_rng(0))
    assert (found.training.folder.classes, found.source) == (["freight train", "valid"], None)


def write_masked(layout):
    random, truths = np.random.default_rng(0), {}
    for index in range(10):
        (top, left), mask = random.integers(0, 20, 2), np.zeros((40, 48), np.uint8)
        mask[top : top + 20, left : left + 24] = 255
        pixels = np.where(mask[..., None], (200, 40, 40), (40, 40, 200)) + random.integers(-40, 40, (40, 48, 3))
        for kind, name, array in (("images", f"{index}.BMP", pixels), ("masks", f"{index}.png", mask)):
            path = Path("data", layout.format(kind=kind, part="train" if index > 1 else "val", name=name))
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(path)
        truths[f"{index}.png"] = mask
    return truths


@pytest.mark.parametrize("layout", ["{part}/{kind}/{name}", "{kind}/{part}/{name}"])
def test_a_split_may_hold_the_images_and_masks_or_lie_inside_them(anyconv, layout):
    write_masked(layout)
    training, validation, _ = split(Path("data"), None, 0.5, np.random.default_rng(0))
    assert (len(training.indices), [path.name for path in validation.folder._paths]) == (8, ["0.BMP", "1.BMP"])


@pytest.mark.parametrize("names", [("train", "train_masks"), ("images", "ground_truth")])
def test_masks_under_another_name_are_not_taken_for_a_class(anyconv, names):
    write_masked("{kind}/{name}")
    for old, new in zip(("images", "masks"), names, strict=True):
        Path("data", old).rename(Path("data", new))
    anyconv("train", "data", "-o", "m.onnx").assert_refused(f'"{Path("data", names[1])}" has the masks of')


def test_unlabelled_images_beside_the_training_folder_are_no_class(anyconv, photos):
    shutil.copytree(photos, "data/train")
    shutil.copytree(Path(photos, min(CLASSES)), "data/test")
    found = split(Path("data"), None, 0.2, np.random.default_rng(0))
    assert (found.training.folder.classes, found.source) == (sorted(CLASSES), None)
    Path("data/test").rename("data/unlabelled")
    anyconv("train", "data", "-o", "m.onnx").assert_refused("would count as one class")


def test_a_folder_with_masks_gives_a_segmenter_whose_masks_run_writes(anyconv):
    truths = write_masked("{kind}/{name}")
    backbone = ac.Sequential(ac.layers.Conv2d(3, 8, 3, 2, 1), ac.layers.ReLU(), ac.layers.Conv2d(8, 8, 3, 2, 1))
    ac.save(backbone, "start.onnx", input_shapes=[("batch", 3, 24, 24)])
    done = anyconv(
        "train", "data", "-o", "mine.onnx", "--model", "start.onnx", "--scale", "unit", "--epochs", 8, "--json"
    )
    assert (done.json["classes"], done.json["held_out"], done.json["iou"] > 0.85) == (["0", "255"], 2, True)

    written = anyconv("run", "mine.onnx", "data/images", "-o", "found", "--json").json["pictures"]
    assert len(written) == 10
    for each in written:
        assert (np.asarray(Image.open(each["mask"])) == truths[Path(each["mask"]).name]).mean() > 0.93
    Path("data/masks/9.png").unlink()
    anyconv("train", "data", "-o", "other.onnx", "--model", "start.onnx").assert_refused("9.BMP")


def test_all_bad_images_are_named_before_training_and_loose_ones_are_counted(anyconv, colour_model, photos):
    bad = [Path(photos, name, "7.png") for name in CLASSES]
    shutil.copy(bad[0], photos)
    for path in bad:
        path.write_bytes(path.read_bytes()[:200])
    done = anyconv("train", photos, "-o", "mine.onnx", "--model", colour_model(), *QUICK)
    assert done.status == 1
    assert all(f'error: Cannot read the image "{path}"' in done.err for path in bad)
    assert "left out: 1." in done.err


def test_a_grey_network_whose_last_weight_is_reshaped_loses_only_its_last_layer(anyconv, photos, models_dir):
    done = anyconv("train", photos, "-o", "mine.onnx", "--model", models_dir / "mnist.onnx", *QUICK)
    assert (done.status, done.err) == (0, "")
    assert done.out.startswith('Cut off: "Parameter193", "Parameter194". The new head reads the 256 channels of')
    model = ac.load("mine.onnx")
    assert ac.Session(model).input_shapes == (("batch", 1, 28, 28),)
    assert model.state_dict()["head.weight"].shape == (2, 256)


def test_the_default_network_learns_with_the_default_rate(anyconv, photos):
    done = anyconv("train", photos, "-o", "mine.onnx", "--size", 32, "--epochs", 3, "--json")
    if "Hugging Face hub" in done.err:
        pytest.skip("the Hugging Face hub cannot be reached")
    assert done.json["accuracy"] == 1


def test_without_matplotlib_the_model_is_still_written(anyconv, colour_model, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    done = anyconv("train", photos, "-o", "mine.onnx", "--model", colour_model(), *QUICK)
    assert (done.status, [path.name for path in Path().glob("mine*")]) == (0, ["mine.onnx"])
    assert "anyconv[plot]" in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent -o m.onnx", "absent"),
        ("photos -o m.pth", "must end in .onnx"),
        ("photos -o m.onnx --hold-out 20", "between 0 and 1"),
        ("photos -o m.onnx --lr 0,01", "a point for its decimals"),
        ("photos -o m.onnx --seed -1", "seed"),
        ("photos -o m.onnx --features nothing", 'no tensor "nothing"'),
        ("one -o m.onnx", "needs two or more"),
        ("lonely -o m.onnx", "has one image"),
        ("one -o m.onnx --validation photos", "needs two or more"),
        ("photos -o m.onnx --validation lonely", '"green", which the training data lacks'),
        ("photos -o m.onnx --validation photos", "no images to learn from but those to measure on"),
        ("damaged -o m.onnx", "7.png"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(anyconv, colour_model, photos, arguments, message):
    shutil.copytree("photos/bleu foncé", "one/blue")
    for name in ("lonely", "damaged"):
        shutil.copytree("photos", name)
    Path("lonely/green").mkdir()
    shutil.copy("one/blue/0.png", "lonely/green")
    Path("damaged/bleu foncé/7.png").write_text("no picture")
    anyconv("train", *arguments.split(), "--model", colour_model()).assert_refused(message)
    assert list(Path().glob("m.*")) == []
