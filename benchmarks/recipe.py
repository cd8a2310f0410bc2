"""The accuracy of `anyconv train` with its defaults, beside a linear probe on the same backbone.

Each data set is a folder with train/ and val/. Both see only train/, of which the command holds out its fifth, and are
scored on val/. The probe is scikit-learn's logistic regression on all of train/: the better of raw and standardized
features. A backbone's name with "+folded" is its ONNX export, with BatchNorm folded by ONNX Runtime.
"""

from __future__ import annotations

import argparse
import io
import statistics
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import anyconv as ac
from anyconv import cli
from anyconv.backends.cpu.threads import choose_threads
from anyconv.cli.opening import PRETRAINED
from anyconv.cli.transfer import Classifier, Embedding
from command_line import add_record_option, host_recorder

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def exported(backbone: str, side: int, path: Path) -> Path:
    name, _, folded = backbone.partition("+")
    ac.save(getattr(ac.models, name)(pretrained=True), path, input_shapes=[("batch", 3, side, side)])
    if folded:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(path.read_bytes(), options)
    return path


def photos(folder: Path, side: int) -> ac.data.ImageFolder:
    return ac.data.ImageFolder(folder, resize=side * 8 // 7, crop=side, mean=MEAN, std=STD)


def probe(network: Path, folder: Path, side: int, threads: int | None) -> float:
    session = ac.Session(Embedding(Classifier(ac.load(network), None, (1, 3, side, side), 2)), threads=threads)
    sets = (photos(folder / part, side) for part in ("train", "val"))
    train, test = ((np.vstack([session.run(each[i][0][None]) for i in range(len(each))]), each.labels) for each in sets)
    models = LogisticRegression(max_iter=1000), make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return float(max(model.fit(*train).score(*test) for model in models))


def trained(model: str, folder: Path, side: int, threads: int | None, seed: int, output: Path) -> float:
    flags = ["--model", model, "--scale", "imagenet", "--size", side, "--seed", seed, "-o", output]
    with redirect_stdout(io.StringIO()):
        if cli.main(list(map(str, ["train", folder / "train", *flags, *(["--threads", threads] if threads else [])]))):
            raise SystemExit(1)
    scores = ac.Session(output, threads=threads).evaluate(photos(folder / "val", side), batch_size=16)
    return float(scores["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--backbones", nargs="+", default=[*PRETRAINED, "mobilenet_v3_small+folded"])
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    add_record_option(parser)
    options = parser.parse_args()
    side, threads = options.size, options.threads
    recorder = host_recorder(options.record, f"recipe {side}", f"{side} pixels", choose_threads(threads))
    with tempfile.TemporaryDirectory() as scratch:
        for backbone in options.backbones:
            network = exported(backbone, side, Path(scratch, "start.onnx"))
            model, output = backbone if backbone in PRETRAINED else str(network), Path(scratch, "trained.onnx")
            for folder in options.folders:
                theirs = probe(network, folder, side, threads)
                ours = [trained(model, folder, side, threads, seed, output) for seed in range(options.seeds)]
                mean = statistics.mean(ours)
                row = {"probe": f"{theirs:.1%}", "mean": f"{mean:.1%}", "worst seed": f"{min(ours):.1%}"}
                recorder.add(f"{backbone}, {folder.name}", {**row, "gain, points": round(100 * (mean - theirs), 1)})
                print(
                    f"{backbone:<28}{folder.name:<12}", *(f"{name} {value}" for name, value in row.items()), flush=True
                )


if __name__ == "__main__":
    main()
