"""A sample of whole networks by both routes. zoo.py has torchvision's and timm's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from torch_parity import compiled_outcome, errors, loaded_outcome, outcome, randomized
from torch_ties import without_ties


def unit(inputs, outputs, kernel, activation, **options):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(inplace=True))


class Classifier(nn.Module):
    """An inverted residual block with squeeze-and-excite, a dense connection and a channel shuffle."""

    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.head = unit(3, 8, 3, nn.SiLU, stride=2), nn.Conv2d(8, 8, 1), nn.Linear(16, 5)
        self.depthwise = unit(8, 8, 5, nn.Hardswish, groups=8)

    def forward(self, x):
        y = self.depthwise(x := self.stem(x))
        y = y * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(y, 1)))
        y += x
        both = torch.cat([x, y], 1)
        return self.head(both.view(len(x), 2, 8, -1).transpose(1, 2).contiguous().view_as(both).mean((2, 3)))


class Detector(nn.Module):
    """A feature pyramid, whose boxes are decoded in place on a grid that it caches."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = unit(3, 6, 3, nn.LeakyReLU, stride=2), unit(6, 6, 3, nn.ReLU6, stride=2)
        self.head, self.grids = nn.Sequential(nn.GroupNorm(2, 6), nn.Conv2d(6, 5, 1)), {}

    def forward(self, x):
        coarse = self.coarse(fine := self.fine(x))
        levels = [fine + F.interpolate(coarse, fine.shape[2:]), coarse]
        boxes = [self.decoded(self.head(level).permute(0, 2, 3, 1).clone()) for level in levels]
        return {"boxes": torch.cat(boxes, 1), "features": coarse}

    def decoded(self, y):
        if y.shape not in self.grids:
            self.grids[y.shape] = torch.stack(torch.meshgrid(*map(torch.arange, y.shape[1:3]), indexing="ij"), -1)
        y[..., :2] = y[..., :2].sigmoid() + self.grids[y.shape]
        y[..., 2:4] = y[..., 2:4].exp()
        return y.flatten(1, 2)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 1, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2)
        tokens = self.block(torch.cat([self.token.expand(len(x), -1, -1), tokens], 1))
        return self.block.self_attn(tokens, tokens, tokens)


def gan():
    """A generator, and a discriminator whose spectral norm updates buffers."""
    generator = [nn.ReflectionPad2d(1), parametrizations.weight_norm(nn.Conv2d(3, 4, 3)), nn.InstanceNorm2d(4)]
    generator += [nn.PReLU(), nn.ConvTranspose2d(4, 12, 4, 2, 1), nn.PixelShuffle(2), nn.Tanh()]
    return nn.Sequential(*generator, parametrizations.spectral_norm(nn.Conv2d(3, 4, 4, 4)), nn.LeakyReLU(0.2, True))


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("network", [Classifier, Detector, Transformer, gan])
def test_both_routes_match_eager_pytorch(network, training, logged):
    module, inputs = randomized(network()), [torch.randn(2, 3, 12, 8)]
    expected = outcome(module, inputs, training, dtype=torch.float64)
    for route in (compiled_outcome, loaded_outcome):
        assert max(errors(route(module, inputs, training), expected).values()) < 1e-4, route
    assert logged() == []


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_zoo_forgives_a_tie_and_no_fault(is_faulty):
    """Two inputs, a rounding error apart, have one unit on either side of its ReLU's kink."""
    module, x = (
        randomized(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(True), nn.Conv2d(8, 8, 3))),
        torch.randn(2, 3, 8, 8),
    )
    with torch.no_grad():
        module[0].bias[0] += 2e-6 - module[0](x)[0, 0, 2, 2]
    nudged = x - 4e-6 * F.pad(module[0].weight[0].detach(), (2, 3, 2, 3)) / module[0].weight[0].detach().square().sum()
    found, expected = outcome(module, [nudged], True), outcome(module, [x], True, dtype=torch.float64)
    found["gradients"]["0.weight"] *= 1.001 if is_faulty else 1
    assert errors(found, expected)["gradients"] > 1e-3
    *_, fit = without_ties(found["gradients"], expected["gradients"], module, [x], near=1e-4)
    assert (errors(found | {"gradients": fit}, expected)["gradients"] > 1e-4) == is_faulty
