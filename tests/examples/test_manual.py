"""Runs each page's code, on small stand-ins for the files and models that it supposes the reader to have."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import matplotlib.pyplot
import pytest
from PIL import Image

import anyconv as ac
from anyconv import cli
from anyconv.graph import OPERATORS
from placements import opencl_device
from torch_oracle import normal

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKDOWN = [*PAGES, ROOT / "CHANGELOG.md", *sorted((ROOT / "benchmarks").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = (shlex.split(line, comments=True) for code in blocks(page, "sh") for line in code.splitlines())
    return [words[1:] for words in lines if words[:1] == ["anyconv"]]


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@pytest.fixture
def supposed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (
        f"photos/{part}/{name}/{n}.jpg" for part in ("train", "test") for name in ("red", "blue") for n in "01"
    ):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12 + int(Path(path).stem), 9), Path(path).parent.name).save(path)
    Image.new("RGB", (12, 9), "orange").save("cat.jpg")
    features = ac.Sequential(ac.layers.Conv2d(3, 512, 1, 64), ac.layers.AdaptiveAvgPool2d(1), ac.layers.Flatten())
    ac.save(features, "resnet18.onnx", input_shapes=[("batch", 3, 224, 224)], output_names=["features"])
    if re.search(r"pretrained=True|anyconv run resnet18", "".join(blocks(page, "(?:python|sh)"))):
        try:
            ac.models.resnet18(pretrained=True)
        except ac.ModelError as error:
            pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    model, images = ac.Sequential(ac.layers.Tanh()), normal(1, 3, 224, 224)
    model.layer4 = ac.layers.ReLU()
    with mock.patch.dict(OPERATORS):
        yield {"ac": ac, "model": model, "backbone": model, "head": model, "images": images, "batch": images}
    matplotlib.pyplot.close("all")


@each(page for page in PAGES if blocks(page, "python"))
def test_the_python_runs(page, supposed):
    code = "\n".join(blocks(page, "python"))
    if re.search(r'^[^#]*("gpu"|OpenCLDevice)', code, re.MULTILINE):
        opencl_device()
        code = code.replace('"gpu"', '"opencl"')
    if "mpi4py" in code:  # MPI, once started, would stay in this process
        subprocess.run([sys.executable, "-c", code], check=True)
    else:
        exec(code, supposed)


@each(filter(commands, PAGES))
def test_the_commands_succeed(page, supposed):
    assert [cli.main(words) for words in commands(page)] == [0] * len(commands(page))


@each(MARKDOWN)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
