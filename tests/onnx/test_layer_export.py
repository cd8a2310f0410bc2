import pytest

import anyconv as ac
from anyconv import layers
from onnx_oracle import assert_close, normal, runtime, saved

LAYERS = [
    *(layers.PReLU(8), layers.ELU(0.5), layers.SELU(), layers.Mish(), layers.Softplus(2, 1), layers.Softsign()),
    *(layers.Asinh(), layers.ScaledTanh(), layers.GroupNorm(2, 8), layers.InstanceNorm2d(8, affine=True)),
    *(layers.LocalResponseNorm(3, 0.5), layers.L2Norm(), layers.PixelShuffle(2), layers.ConstantPad2d(1, 2.0)),
    *(layers.ReflectionPad2d((1, 2, 0, 1)), layers.ReplicationPad2d(2)),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.layer_type)
def test_a_layer_saved_with_dynamic_axes_gives_the_same_in_onnx_runtime_and_loaded_again(layer, tmp_path):
    model = saved(layer, tmp_path, input_shapes=[("batch", 8, "height", "width")])
    for x in (normal(1, 8, 5, 7), normal(3, 8, 9, 4)):
        expected = runtime(model)(x)
        assert_close(ac.Session(layer).run(x), expected)
        assert_close(ac.Session(model).run(x), expected)
