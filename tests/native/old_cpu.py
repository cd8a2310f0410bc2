"""Run by run.sh on an emulated processor without AVX, where the real extension must load and compute rightly."""

import numpy as np

import anyconv as ac
from anyconv.backends.cpu import instruction_sets

assert instruction_sets()[-1] == "generic", instruction_sets()

ac.seed(0)
model = ac.Sequential(
    ac.layers.Conv2d(3, 8, 3, padding=1),
    ac.layers.ReLU(),
    ac.layers.Conv2d(8, 8, 3, groups=8),
    ac.layers.MaxPool2d(2),
    ac.layers.Flatten(),
    ac.layers.Linear(8 * 5 * 5, 4),
)
x, labels = np.random.default_rng(0).standard_normal((2, 3, 12, 12), np.float32), np.array([1, 3])
expected = ac.Session(model, backend="tinycnn").gradients(x, labels, loss=ac.losses.CrossEntropy())
for backend in ("avx", "nnpack"):
    loss, gradients = ac.Session(model, backend=backend).gradients(x, labels, loss=ac.losses.CrossEntropy())
    np.testing.assert_allclose(loss, expected[0], rtol=1e-5)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, expected[1][name], atol=1e-5, err_msg=f"{backend} {name}")
print("the extension trains a small model without AVX")
