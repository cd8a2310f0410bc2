import math

import numpy as np
import pytest
import torch

import anyconv as ac
from models.twins import twin_of
from onnx_oracle import assert_close, normal, runtime

CLASSES = 10
# Of torchvision's models with 1000 classes, from its documentation; and the inputs of the last layer.
PUBLISHED = {
    "vgg16": (138_357_544, 4096),
    "resnet18": (11_689_512, 512),
    "resnet50": (25_557_032, 2048),
    "mobilenet_v2": (3_504_872, 1280),
    "lenet5": (61_706 + 990 * 85, 84),
}


class Case:
    def __init__(self, name):
        ac.seed(0)
        self.name, self.model = name, getattr(ac.models, name)(num_classes=CLASSES)
        self.twin = twin_of(name, self.model, CLASSES)
        self.x = normal(2, 1, 28, 28) if name == "lenet5" else normal(2, 3, 32, 40)
        norms = [module for module in self.twin.modules() if isinstance(module, torch.nn.BatchNorm2d)]
        if norms:  # give them statistics of real activations, with which values neither vanish nor grow
            for norm in norms:
                norm.momentum = 1.0
            with torch.no_grad():
                self.twin.train()(torch.from_numpy(normal(8, 3, 64, 64)))
            self.model.load_state_dict({key: value.numpy() for key, value in self.twin.eval().state_dict().items()})

    def expected(self, x):
        with torch.no_grad():
            return self.twin(torch.from_numpy(x)).numpy()


@pytest.fixture(scope="module", params=list(PUBLISHED))
def case(request):
    return Case(request.param)


def test_has_the_published_number_of_parameters(case):
    total, features = PUBLISHED[case.name]
    assert sum(row.parameters for row in case.model.summary(case.x.shape)) == total - (1000 - CLASSES) * (features + 1)


def test_starts_from_torchvisions_distributions(case):
    for module in case.twin.modules():
        if isinstance(module, (torch.nn.Conv2d, torch.nn.Linear)):
            weight = module.weight.detach()
            deviation, has_zero_bias = 1 / math.sqrt(3 * weight[0].numel()), False  # torch.nn's own
            if case.name != "lenet5" and weight.ndim == 4:
                deviation, has_zero_bias = math.sqrt(2 / weight[:, 0].numel()), True
            elif case.name in ("vgg16", "mobilenet_v2"):
                deviation, has_zero_bias = 0.01, True
            sample = weight.flatten()[:100_000]
            assert float(sample.std()) == pytest.approx(deviation, rel=4 / math.sqrt(len(sample)))
            assert module.bias is None or bool(module.bias.any()) != has_zero_bias


def test_output_matches_pytorch(case):
    assert_close(ac.Session(case.model).run(case.x), case.expected(case.x), 1e-4)


@pytest.fixture
def smooth(case, monkeypatch):
    """SiLU for ReLU and average for max pooling, on both sides.

    Rounding that flips a single ReLU puts PyTorch's float32 gradients of ResNet-50 3% from its own float64 ones.
    """
    for layers, ops in ((ac.layers, ac.ops), (torch.nn, torch.nn.functional)):
        for activation in (layers.ReLU, layers.ReLU6):
            monkeypatch.setattr(activation, "forward", lambda _, x, ops=ops: ops.silu(x))
        monkeypatch.setattr(
            layers.MaxPool2d,
            "forward",
            lambda pool, x, ops=ops: ops.avg_pool2d(x, pool.kernel_size, pool.stride, pool.padding),
        )
    case.model.metadata = {}  # assigning an attribute discards the traces
    yield case
    case.model.metadata = {}


def test_every_gradient_matches_pytorch(smooth):
    model, twin, x, labels = smooth.model, smooth.twin, smooth.x, np.array([3, 7])
    loss, gradients = ac.Session(model).gradients(x, labels, loss=ac.losses.CrossEntropy(), training=False)
    expected = torch.nn.functional.cross_entropy(twin(torch.from_numpy(x)), torch.from_numpy(labels))
    parameters = dict(twin.named_parameters())
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert gradients.keys() == parameters.keys()
    for name, theirs in zip(parameters, torch.autograd.grad(expected, list(parameters.values())), strict=True):
        assert torch.dist(torch.from_numpy(gradients[name]), theirs) < 1e-4 * theirs.norm(), name


def test_export_with_dynamic_axes_is_right_in_onnx_runtime_at_other_sizes(case, tmp_path):
    if case.name == "lenet5":
        declared, shapes = ("batch", 1, 28, 28), [(1, 1, 28, 28), (5, 1, 28, 28)]
    else:
        declared, shapes = ("batch", 3, "height", "width"), [(1, 3, 97, 259), (3, 3, 33, 70)]
    path = tmp_path / "model.onnx"
    ac.save(case.model, path, input_shapes=[declared])
    run, loaded = runtime(path), ac.load(path)
    path.unlink()
    for shape in shapes:
        assert_close(run(normal(*shape)), case.expected(normal(*shape)), 1e-4)
    assert_close(ac.Session(loaded).run(case.x), case.expected(case.x), 1e-4)


@pytest.mark.parametrize("classes", [0, 2.5, "ten"])
def test_a_bad_number_of_classes_is_refused(classes):
    with pytest.raises(ac.ModelError, match=r"resnet18.*num_classes"):
        ac.models.resnet18(num_classes=classes)
