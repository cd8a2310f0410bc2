import numpy as np
import pytest

from anyconv.backends.opencl.engine import OpenCLEngine
from anyconv.backends.storage_types import BFLOAT16, FLOAT16
from anyconv.ops.primitives import CONV
from anyconv.ops.window import slide
from backends.opencl.rig import Rig, limited, map_of, node_of, run, small_integers

pytestmark = pytest.mark.usefixtures("quick_builds")


def gate(shape, hidden, outputs):
    """The pooling, its values, the nodes after it, and their result. Only the second layer has a bias."""
    x, offsets = small_integers(*shape), small_integers(shape[0], hidden, 1, 1)
    first, second = small_integers(hidden, shape[1], 1, 1), small_integers(outputs, hidden, 1, 1, seed=1)
    bias, attrs = small_integers(outputs), {"window": slide((1, 1), (1, 1)), "groups": 1}
    pooling, values = map_of([x], [], [(0, "sum")], (2, 3))
    mean, _ = map_of([pooling.output], [("constant", (), 0.5), ("mul", (0, 1))], [(2,)])
    squeeze, firsts = node_of(CONV, mean.output, first, **attrs)
    relu, more = map_of([squeeze.output, offsets], [("add", (0, 1)), ("constant", (), 0), ("max", (2, 3))], [(4,)])
    excite, seconds = node_of(CONV, relu.output, second, bias, **attrs)
    last, _ = map_of([excite.output], [("constant", (), 7), ("sub", (0, 1))], [(2,)])
    middle = np.maximum(x.sum((2, 3)) / 2 @ first[..., 0, 0].T + offsets[..., 0, 0], 0)
    expected = (middle @ second[..., 0, 0].T + bias - 7)[..., None, None]
    return pooling, values | firsts | more | seconds, [mean, squeeze, relu, excite, last], expected


@pytest.mark.parametrize(
    ("sizes", "options", "items"),
    [
        (((2, 24, 9, 7), 6, 70), {}, 256),
        (((2, 12, 1, 1), 1, 1), {"skew": 1}, 256),
        (((1, 40, 3, 5), 5, 40), {"image_type": FLOAT16}, 256),
        (((3, 36, 2, 3), 9, 36), {"image_type": BFLOAT16}, 256),
        (((1, 44, 2, 2), 11, 20), {}, 8),
    ],
    ids=["two slices", "misaligned", "fp16", "bf16 in fours", "more of everything than work-items"],
)
def test_a_gate_is_one_launch(engine, monkeypatch, sizes, options, items):
    own_limit = OpenCLEngine._group_limit
    monkeypatch.setattr(OpenCLEngine, "_group_limit", lambda self, kernel: min(items, own_limit(self, kernel)))
    pooling, values, chain, expected = gate(*sizes)
    (result,) = run(limited(engine, gpu=True), pooling, values, "libdnn", chain=chain, **options)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "sizes",
    [((1, 18, 4, 4), 4, 18), ((1, 64, 80, 80), 4, 64), ((64, 256, 7, 7), 64, 256), ((1, 3076, 1, 1), 4, 8)],
    ids=["no whole vectors", "a large image", "many images", "too many channels"],
)
def test_other_gates_keep_their_launches(engine, sizes):
    pooling, values, chain, _ = gate(*sizes)
    assert not Rig(limited(engine, gpu=True), values, chain=chain).claims(pooling, "libdnn")
