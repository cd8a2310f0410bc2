"""Checks published files with control flow against ONNX Runtime: silero-vad, a Piper voice and Mask R-CNN.

Each runs on several inputs. It is also saved again, and ONNX Runtime runs that file. The one argument is a folder with
`mask_rcnn.onnx` and the package silero-vad.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import anyconv as ac

TOLERANCE = 1e-3  # of an output's largest value
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

Feed = dict[str, Any]


def cases(folder: Path) -> Iterator[tuple[Path, list[Feed]]]:
    random = np.random.default_rng(0)

    def noise(*shape: int) -> Any:
        return random.random(shape, np.float32)

    rates = ((16000, 576), (8000, 288))
    feeds = [{"input": noise(2, size) - 0.5, "state": noise(2, 2, 128), "sr": np.array(rate)} for rate, size in rates]
    yield folder / "silero_vad/data/silero_vad.onnx", feeds

    silent = np.array([0, 1, 0], np.float32)  # the first and the last scale its random noise
    feeds = [
        {"input": random.integers(1, 100, (1, n)), "input_lengths": np.array([n]), "scales": silent} for n in (9, 40)
    ]
    yield Path(hf_hub_download("rhasspy/piper-voices", VOICE)), feeds

    yield folder / "mask_rcnn.onnx", [{"image": noise(3, 160, 200)}, {"image": noise(3, 140, 130)}]


def error(found: Sequence[Any], expected: Sequence[Any]) -> float:
    pairs = list(zip(found, expected, strict=True))
    if any(ours.shape != theirs.shape or not theirs.any() for ours, theirs in pairs):
        return np.inf
    return float(np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs]))


def main(folder: Path) -> bool:
    is_good = True
    for path, feeds in cases(folder):
        session = ac.Session(path)
        ac.save(session.model, folder / "saved.onnx")
        original, saved = (onnxruntime.InferenceSession(each) for each in (path, folder / "saved.onnx"))
        for feed in feeds:
            found, expected = session.run(feed), original.run(None, feed)
            errors = (
                error(found if isinstance(found, tuple) else [found], expected),
                error(saved.run(None, feed), expected),
            )
            print(f"{path.name}: off by {errors[0]:.1e}, and by {errors[1]:.1e} once saved", flush=True)
            is_good &= all(each <= TOLERANCE for each in errors)
    return is_good


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
