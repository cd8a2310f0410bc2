"""A PyTorch module as a Layer."""

import copy
import logging
import pickle
import random
import threading

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anyconv as ac
from torch_oracle import assert_close, normal
from torch_parity import randomized

CROSS_ENTROPY = ac.losses.CrossEntropy()


class Net(nn.Module):
    """A convolution with its BatchNorm, and a function of the module and their result."""

    def __init__(self, function=lambda m, x: m.head(x.mean((2, 3)))):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Linear(4, 5)
        self.function = function
        randomized(self)

    def forward(self, images):
        return self.function(self, F.relu(self.norm(self.conv(images)), inplace=True))


def flat(m, x):
    return m.head(x.permute(0, 2, 3, 1).reshape(x.shape[0], x.shape[2] * x.shape[3], 4))


def evaluated(module, x):
    with torch.no_grad():
        return module.eval()(torch.from_numpy(x))


def test_fit_trains_as_pytorch_does_and_the_module_takes_the_weights_back():
    module, x, y = Net(), normal(4, 3, 6, 6), np.arange(4)
    module.head.bias.requires_grad_(False)
    twin, session = copy.deepcopy(module), ac.Session(module)
    session.fit(x, y, loss=CROSS_ENTROPY, optimizer=ac.optim.SGD(0.1), epochs=3, shuffle=False, progress=False)
    assert module.norm.num_batches_tracked == 0
    module.load_state_dict(session.model.state_dict(), strict=True)

    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(twin(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        optimizer.step()
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    assert session.input_names == ("images",)


def test_torch_save_writes_its_state_dict_as_pytorch_reads_it(tmp_path):
    module = Net()
    torch.save(ac.load(module).state_dict(), tmp_path / "weights.pth")
    torch.testing.assert_close(torch.load(tmp_path / "weights.pth"), module.state_dict(), rtol=0, atol=0)


def test_it_runs_at_any_size_and_after_pickling():
    module = Net(flat)
    session = pickle.loads(pickle.dumps(ac.Session(module)))
    for x in (normal(1, 3, 5, 9), normal(3, 3, 4, 4)):
        assert_close(session.run(x), evaluated(module, x))


def test_shared_parameters_stay_shared():
    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    module[2].weight, x = module[0].weight, normal(2, 3)
    layer = ac.load(module)
    assert list(layer.state_dict()) == list(module.state_dict())
    grads = ac.Session(layer).gradients(x, loss=lambda y, _: y.sum())[1]
    module(torch.from_numpy(x)).sum().backward()
    assert_close(grads["0.weight"], module[0].weight.grad)


def test_dropout_and_stochastic_depth_act_only_in_training():
    class Drops(nn.Module):
        def forward(self, x):
            keep = x.new_empty(x.shape[0], 1).bernoulli_(0.75).div_(0.75) if self.training else 1
            return F.dropout(x, 0.2, self.training), x * keep

    layer, x = ac.load(Drops()), np.ones((2000, 4), np.float32)
    np.testing.assert_array_equal(ac.Session(layer).run(x), [x, x])
    elements, rows = layer.forward_propagation(x)
    assert set(elements.flat) == {0, 1.25}
    assert (elements == 0).mean() == pytest.approx(0.2, abs=0.03)
    assert (rows == rows[:, :1]).all()
    assert (rows == 0).mean() == pytest.approx(0.25, abs=0.05)
    assert (layer.forward_propagation(x)[0] != elements).any()


@pytest.mark.parametrize("how", ["requires_grad", "eval", "freeze"])
def test_a_batch_norm_keeps_its_statistics_where_each_library_says_so(how):
    module = Net()
    module.norm.requires_grad_(how != "requires_grad").train(how != "eval")
    layer = ac.load(module)
    if how == "freeze":
        layer.freeze("norm.*")
    ac.Session(layer).train_step(normal(2, 3, 6, 6), [0, 1], loss=CROSS_ENTROPY, optimizer=ac.optim.SGD(0.1))
    moved = {name for name, array in layer.state_dict().items() if (array != module.state_dict()[name].numpy()).any()}
    assert ("norm.running_mean" in moved) == (how == "requires_grad")
    assert ("norm.weight" in moved) == (how == "eval")


def test_it_is_a_part_like_any_other_and_keeps_its_layers_names():
    module, x = Net(), normal(2, 3, 6, 6)
    model = ac.Sequential(ac.load(module), ac.layers.Tanh())
    assert_close(ac.Session(model).run(x), evaluated(module, x).tanh())
    assert ("0.conv", "conv") in [(row.layer, row.op) for row in ac.Session(model).explain(x)]
    assert [(row.name, row.parameters) for row in model.summary(x.shape)][:2] == [("0.conv", 108), ("0.norm", 8)]


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv = nn.Embedding(10, 16), nn.Conv1d(16, 32, 3)

    def forward(self, gains, ids):
        return self.conv(self.embedding(ids + 1).transpose(1, 2) * gains[:, None])


def test_an_input_that_must_be_integers_is_saved_and_quantized_so(tmp_path):
    module, gains, ids = Tokens().eval(), normal(32, 12), np.random.default_rng(0).integers(0, 9, (32, 12))
    expected = module(torch.from_numpy(gains), torch.from_numpy(ids)).detach().numpy()
    ac.save(module, tmp_path / "net.onnx", input_shapes=[("batch", "length")] * 2)
    peer = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert_close(peer.run(None, {"gains": gains, "ids": ids})[0], expected)
    assert_close(ac.Session(ac.quantize(module, (gains, ids))).run(gains, ids), expected, 0.05)


def test_it_is_saved_as_onnx_with_dynamic_axes(tmp_path):
    module, x = Net(lambda m, x: flat(m, F.pad(x[:, [3, 2, 1, 0]], (0, 1)))), normal(3, 3, 7, 5)
    ac.save(module, tmp_path / "net.onnx", input_shapes=[("batch", 3, "height", "width")])
    assert_close(onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"images": x})[0], evaluated(module, x))


def test_a_branch_on_a_dynamic_axis_is_not_saved(tmp_path):
    layer = ac.load(Net(lambda m, x: x * 2 if x.shape[0] == 1 else x))
    with pytest.raises(ac.ShapeError, match="branches on a size"):
        ac.save(layer, tmp_path / "net.onnx", input_shapes=[("batch", 3, 4, 4)])


def test_what_anyconv_lacks_is_folded_if_it_is_constant():
    module = Net(lambda m, x: x * torch.arange(1, 5, dtype=torch.float64).lgamma().float())
    assert_close(ac.Session(module).run(x := normal(1, 3, 6, 6)), evaluated(module, x))


def test_no_grad_and_detach_stop_the_gradient():
    def function(m, x):
        y = x * 1
        with torch.no_grad():
            scale = y.mean()
            y.clamp_(max=0.2)
        return m.head((y * x.detach() / scale).sum((2, 3)))

    module, x = Net(function), normal(2, 3, 6, 6)
    grads = ac.Session(module).gradients(x, loss=lambda y, _: y.sum())[1]
    module(torch.from_numpy(x)).sum().backward()
    assert_close(grads["conv.weight"], module.conv.weight.grad)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def test_a_custom_gradient_runs_but_does_not_train():
    module, x = Net(lambda m, x: Reversal.apply(x)), normal(2, 3, 6, 6)
    session = ac.Session(module)
    assert_close(session.run(x), evaluated(module, x))
    with pytest.raises(ac.UnsupportedError, match=r"torch\.compile"):
        session.gradients(x, loss=lambda y, _: y.sum())


def counting(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x * m.calls


def remembering(m, x):
    m.last = x + getattr(m, "last", 0)
    return m.last


REFUSED = {
    "control flow or a shape that depends on the data": [
        lambda m, x: x if x.sum() > 0 else -x,
        lambda m, x: x * x.max().item(),
        lambda m, x: x[x > 0],
        lambda m, x: x * x.detach().numpy().max(),
    ],
    "calls aten.sort.default, which anyconv lacks": [lambda m, x: x.sort()[0]],
    "draws random numbers in Python": [lambda m, x: x * random.random()],
    "from one call to the next": [counting, remembering],
    'changes "head.weight"': [lambda m, x: x * m.head.weight.data.mul_(0.5).sum()],
    "assigns to a tensor's": [lambda m, x: setattr(x, "data", x.sign()) or x],
}


@pytest.mark.parametrize(("complaint", "function"), [(text, each) for text in REFUSED for each in REFUSED[text]])
def test_what_one_graph_cannot_hold_is_an_error_that_names_torch_compile(complaint, function):
    with pytest.raises(ac.UnsupportedError, match=rf"{complaint}.*torch\.compile"):
        ac.Session(Net(function)).run(normal(1, 3, 6, 6))


def test_what_a_copy_of_the_module_would_lose_is_an_error():
    outer, hooked = nn.Linear(4, 4), Net()
    with pytest.raises(ac.UnsupportedError, match="through a closure"):
        ac.Session(Net(lambda m, x: outer(x))).run(normal(1, 3, 6, 6))
    hooked.head.register_full_backward_hook(print)
    with pytest.raises(ac.UnsupportedError, match="backward hooks"):
        ac.load(hooked)
    with pytest.raises(ac.UnsupportedError, match=r"cannot be copied.*torch\.compile"):
        ac.load(Net(threading.Lock()))


def test_a_wrong_input_names_the_layer_and_logs_no_traceback(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler])
    with pytest.raises(ac.ShapeError, match='Conv2d "conv"'):
        ac.Session(Net()).run(normal(1, 2, 6, 6))
    with pytest.raises(ac.ShapeError, match="does not take this input"):
        ac.Session(Net(lambda m, x: x[0].bmm(x[0]))).run(normal(1, 3, 6, 7))
    assert caplog.records == []


def test_a_part_cannot_be_replaced_afterwards():
    with pytest.raises(ac.ModelError, match="Set `head` on that"):
        ac.load(Net()).head = ac.layers.Linear(4, 2)
