"""Writes the tables of README.md and docs/performance.md, and the chart, from results.json.

A page marks a table's place with `<!--name-->` and `<!--end-->`. What has not been measured does not appear.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import count, product
from pathlib import Path
from statistics import geometric_mean
from string import ascii_uppercase
from typing import NamedTuple

import chart
import results
from results import OVER, Row, Run

ROOT = Path(__file__).parents[1]
MAIN = "inference fp32 avx2 batch=1 threads=2"  # the run that the chart shows
ZEN_5 = MAIN.replace("avx2", "avx512_bf16")
AMX = "inference fp32 amx batch=1 threads=2"
BF16 = "inference bf16 amx batch=1 threads=2"
INT8 = "inference int8 amx batch=1 threads=2"
DYNAMIC = "inference int8-dynamic amx batch=1 threads=2"
COMPARED = ("resnet18", "resnet50", "mobilenet_v2")
LARGE_KERNELS = ("5, 3, 32, 128", "7, 64, 64, 56", "15, 64, 64, 64")
OVERHEADS = (
    "load and first run, ms",
    "peak memory, MB",
    "one tiny convolution, µs",
    "planning a new size, ms",
    "importing everything, ms",
)
TIMES = "\N{MULTIPLICATION SIGN}"
TITLES = {
    "vgg16": "VGG-16",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "squeezenet1_1": "SqueezeNet 1.1",
    "densenet121": "DenseNet-121",
    "mobilenet_v2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "convnext_tiny": "ConvNeXt-T",
    "unet3d": "3-D U-Net",
    "r3d_18": "R3D-18",
    "mobilevit_s": "MobileViT-S",
    "vit_s": "ViT-S",
    "swin_t": "Swin-T",
    "lenet5": "LeNet-5",
    "small_vgg": "small VGG",
    "crnn": "CRNN",
    "crnn_head": "its BiLSTM alone",
    "nearest": f"nearest, {TIMES}2",
    "bilinear": f"bilinear, {TIMES}2",
    "masks": f"bilinear, {TIMES}8",
}

Runs = Mapping[str, Run]


class Headline(NamedTuple):
    """A row of the README's table."""

    run: str
    work: str
    beside: str  # the fastest peer of the run


HEADLINES = (
    Headline(MAIN, "inference", "fastest fp32 peer"),
    Headline("training", "training", "PyTorch fp32 (default)"),
    Headline(ZEN_5, "inference", "fastest fp32 peer"),
    Headline(AMX, "inference", "fastest fp32 peer"),
    Headline(BF16, "bf16 inference", "OpenVINO bf16 (default)"),
    Headline(INT8, "int8 inference", "fastest int8 peer"),
    Headline("bf16 training", "bf16 training", "PyTorch autocast bf16"),
    Headline("gpu inference-fp32-64", "inference", "PyTorch fp32"),
    Headline("gpu inference-fp32-64-tf32", "inference", "PyTorch tf32 (default)"),
    Headline("gpu inference-fp16-64", "fp16 inference", "PyTorch fp16"),
    Headline("gpu inference-fp16-64 compile", "fp16 inference", "`torch.compile` fp16"),
    Headline("gpu training-bf16-64 compile", "bf16 training", "`torch.compile` bf16"),
    Headline("gpu training-fp32-64", "training", "PyTorch fp32"),
    Headline("gpu training-fp32-64-tf32", "training", "PyTorch tf32 (default)"),
    Headline("gpu training-tf32-64", "tf32 training", "PyTorch tf32"),
    Headline("gpu training-tf32-64-bf16", "tf32 training", "PyTorch autocast bf16"),
)


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are text, and the others are aligned as numbers."""
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * labels + "--:|" * (len(header) - labels), *lines[1:]])


def _speed_up(ratio: float) -> str:
    """A loss is bold."""
    return f"**{ratio:.2f}{TIMES}**" if ratio < 1 else f"{ratio:.2f}{TIMES}"


def _cell(row: Row, column: str) -> str:
    value = row.get(column, "")
    if isinstance(value, str):
        return value
    return _speed_up(value) if column.startswith(OVER) or column.endswith("speed-up") else f"{value:g}"


def _letters(runs: Runs) -> dict[tuple[str, str], str]:
    """A setup is a machine and a commit."""
    setups = dict.fromkeys((run.machine, run.commit) for run in runs.values())
    names = ("".join(letters) for length in count(1) for letters in product(ascii_uppercase, repeat=length))
    return dict(zip(setups, names, strict=False))


def _letter(runs: Runs, run: Run) -> str:
    return _letters(runs)[run.machine, run.commit]


def _threads(run: Run) -> list[str]:
    return [f"{run.threads} thread{'s' * (run.threads > 1)}"] if run.threads else []


def _setups(runs: Runs) -> str:
    rows = []
    for setup, letter in _letters(runs).items():
        own = [run for run in runs.values() if (run.machine, run.commit) == setup]
        versions = dict.fromkeys(version for run in own for version in run.versions)
        rows.append([letter, own[0].machine, own[0].release or own[0].commit, ", ".join(versions)])
    return _markdown(["setup", "machine", "anyconv", "versions"], rows, labels=4)


def _table(runs: Runs, names: Sequence[str], columns: Sequence[str] = (), labels: Sequence[str] = ()) -> str:
    """The rows of these runs side by side, by default with every row and column. The corner names their setup."""
    shown = [runs[name] for name in names if name in runs]
    if not shown:
        return ""
    rows: dict[str, Row] = {}
    for run in shown:
        for label, row in run.rows.items():
            if label in labels or not labels:
                rows[label] = row | rows.get(label, {})
    measured = dict.fromkeys(column for row in rows.values() for column in row)
    kept = [column for column in columns or measured if column in measured]
    corner = "; ".join(dict.fromkeys(", ".join([_letter(runs, run), *_threads(run)]) for run in shown))
    body = ([TITLES.get(label, label), *(_cell(row, column) for column in kept)] for label, row in rows.items())
    return _markdown([f"setup {corner}", *kept], body)


def _over(*peers: str) -> list[str]:
    return ["anyconv", *(OVER + peer for peer in peers)]


def _over_the_fastest(row: Row) -> float:
    return min(float(value) for column, value in row.items() if column.startswith(OVER))


def _ranges(runs: Runs) -> str:
    """The geometric mean and the range of the speed-ups, at each setting of inference.py."""
    rows = []
    for name, run in runs.items():
        if not name.startswith("inference "):
            continue
        ratios = list(map(_over_the_fastest, run.rows.values()))
        setting = ", ".join([*name.split()[1:3], run.work, *_threads(run)])
        summary = (geometric_mean(ratios), min(ratios), max(ratios))
        rows.append([setting, _letter(runs, run), str(len(ratios)), *map(_speed_up, summary)])
    return _markdown(["over the fastest peer", "setup", "networks", "mean", "lowest", "highest"], rows, labels=2)


def _gpu(runs: Runs, prefix: str) -> str:
    rows, previous, own = [], "", [run for name, run in runs.items() if name.startswith(prefix)]
    if not own:
        return ""
    networks = [network for network in TITLES if any(network in run.rows for run in own)]
    for run in sorted(own, key=lambda run: run.work.lower()):
        (peer,) = run.peers
        cells = [
            f"{_cell(row, 'anyconv')} ({_cell(row, OVER + peer)})".lstrip() if (row := run.rows.get(network)) else ""
            for network in networks
        ]
        rows.append([run.work * (run.work != previous), peer.removeprefix("PyTorch "), _letter(runs, run), *cells])
        previous = run.work
    return _markdown(["anyconv", "PyTorch", "setup", *(TITLES[network] for network in networks)], rows, labels=3)


def _headlines(runs: Runs) -> str:
    machines: dict[str, list[list[str]]] = {}
    for name, work, beside in HEADLINES:
        if run := runs.get(name):
            cells = [_speed_up(_over_the_fastest(row)) if row else "" for row in map(run.rows.get, COMPARED)]
            machines.setdefault(", ".join([run.machine, *_threads(run)]), []).append([work, beside, *cells])
    rows = ([machine * (not index), *row] for machine, own in machines.items() for index, row in enumerate(own))
    return _markdown(["machine", "work", "beside", *(TITLES[network] for network in COMPARED)], rows, labels=3)


def tables(runs: Runs) -> dict[str, str]:
    table = partial(_table, runs)

    def attention(setting: str, columns: Sequence[str]) -> str:
        return table([f"attention {setting} {name}" for name in TITLES], columns)

    with_memory = [*_over("ONNX Runtime", "OpenVINO"), "MB", "ONNX Runtime MB"]
    return {
        "headlines": _headlines(runs),
        "setups": _setups(runs),
        "inference": table([MAIN], _over("ONNX Runtime", "OpenVINO", "ncnn")),
        "zen-5": table([ZEN_5], _over("ONNX Runtime", "OpenVINO")),
        "ranges": _ranges(runs),
        "amx": table([AMX], _over("ONNX Runtime", "OpenVINO")),
        "bf16": table([BF16], _over("OpenVINO bf16")),
        "serving": table(["serving"]),
        "bf16-training": table(["bf16 training"], [*_over("PyTorch bf16"), "MB", "PyTorch bf16 MB"]),
        "training-accuracy": table(["training accuracy"]),
        "int8-speed": table([INT8], _over("ONNX Runtime", "OpenVINO")),
        "int8-avx2": table([INT8.replace("amx", "avx2")], _over("ONNX Runtime", "OpenVINO")),
        "int8-dynamic": table([DYNAMIC], _over("ONNX Runtime")),
        "int8-dynamic-avx2": table([DYNAMIC.replace("amx", "avx2")], _over("ONNX Runtime")),
        "int8-opencl": "\n\n".join(table([name]) for name in runs if name.startswith("opencl int8 ")),
        "int8": table([name for name in runs if name.startswith("int8 ")]),
        "attention": attention("fp32 avx2", with_memory),
        "attention-zen-5": attention("fp32 avx512_bf16", with_memory),
        "attention-amx": attention("fp32 amx", with_memory),
        "attention-bf16": attention("bf16 amx", _over("OpenVINO bf16")),
        "zoo": table(["zoo"], ["mean speed-up", "lowest speed-up", "highest speed-up"]),
        "large-kernels": table(["large kernels"], ["direct", "FFT", "ONNX Runtime"], LARGE_KERNELS),
        "training": table(["training", "training compile"], [*_over("PyTorch", "torch.compile"), "MB", "PyTorch MB"]),
        "backend-training": table([f"backend training {name}" for name in TITLES], _over("PyTorch", "torch.compile")),
        "backend-inference": table([f"backend inference {name}" for name in TITLES], _over("PyTorch", "torch.compile")),
        "backend-first-call": table([f"backend inference {name} first call" for name in TITLES]),
        "backend-first-step": table([f"backend training {name} first call" for name in TITLES]),
        "backend-gpu": table(["backend gpu"], _over("Session.train_step", "PyTorch on CUDA")),
        "time-to-accuracy": table(["time to accuracy"]),
        "input-pipeline": table(sorted(name for name in runs if name.startswith("input pipeline "))),
        "recipe": table([name for name in runs if name.startswith("recipe ")]),
        "layers": table(["layers inference", "layers training"], [OVER + "ONNX Runtime", OVER + "PyTorch"]),
        "gpu": _gpu(runs, "gpu "),
        "gpu-attention": _gpu(runs, "attention gpu "),
        "gpu-memory": table(["memory of training-bf16-64", "memory of training-bf16-64 compile"]),
        "convolution-rate": table(["convolution rate"]),
        "gpu-training-accuracy": table(["training accuracy gpu"]),
        "start-up": table(["start-up"]),
        "tuning": table(["tuning cpu", "tuning gpu"]),
        "accuracy": table(["accuracy"]),
        "scaling": table(["scaling"]),
        "sync-batch-norm": table(["sync batch norm"]),
        "overheads": table(["overheads"], labels=OVERHEADS),
    }


def _filled(page: str, tables: Mapping[str, str]) -> str:
    def fill(match: re.Match[str]) -> str:
        return "\n\n".join(filter(None, [f"<!--{match[1]}-->", tables[match[1]], "<!--end-->"]))

    return re.sub(r"<!--([\w-]+)-->.*?<!--end-->", fill, page, flags=re.DOTALL)


def _chart(run: Run) -> str:
    speed_ups = {
        TITLES[network]: {peer: float(row[OVER + peer]) for peer in run.peers} for network, row in run.rows.items()
    }
    setting = [run.machine, *_threads(run), "fp32", run.work, f"anyconv {run.release or run.commit}"]
    return chart.draw(", ".join(setting), speed_ups)


def main() -> None:
    runs = results.load()
    for page in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        page.write_text(_filled(page.read_text(encoding="utf-8"), tables(runs)), encoding="utf-8")
    (ROOT / "docs" / "performance.svg").write_text(_chart(runs[MAIN]), encoding="utf-8")


if __name__ == "__main__":
    main()
