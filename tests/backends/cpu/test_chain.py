import numpy as np
import pytest
import torch
import torch.nn.functional as F

import anyconv as ac

# Two images of 32 x 256 x 256 floats take 16 MB, which is more than a step expects to keep in cache.
FOLLOWERS = {
    "depthwise": (lambda: ac.layers.Conv2d(32, 32, 3, 2, 1, groups=32), lambda x, *p: F.conv2d(x, *p, 2, 1, groups=32)),
    "pool": (lambda: ac.layers.MaxPool2d(3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
}


class Branching(ac.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.pool = ac.layers.Conv2d(3, 32, 1), ac.layers.MaxPool2d(2)

    def forward(self, x):
        y = self.conv(x)
        return self.pool(y), y


@pytest.fixture
def images():
    return np.random.default_rng(0).standard_normal((2, 3, 256, 256), np.float32)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", FOLLOWERS)
def test_a_large_image_goes_through_two_layers_in_one_step(images, name, threads):
    layer, function = FOLLOWERS[name]
    model = ac.Sequential(ac.layers.Conv2d(3, 32, 1), ac.layers.SiLU(), layer(), ac.layers.Tanh())
    session = ac.Session(model, threads=threads)
    assert f"gemm + {name}" in [row.algorithm for row in session.explain(images)]
    weight, bias, *rest = (torch.tensor(array).double() for array in model.state_dict().values())
    expected = function(F.silu(F.conv2d(torch.tensor(images).double(), weight, bias)), *rest).tanh()
    np.testing.assert_allclose(session.run(images), expected, atol=1e-5)


def test_an_image_that_is_needed_elsewhere_is_kept(images):
    pooled, whole = ac.Session(Branching(), threads=2).run(images)
    np.testing.assert_array_equal(pooled, F.max_pool2d(torch.tensor(whole), 2))
