"""ReLU and max pooling make training chaotic, so runs of several steps are compared on a network without them."""

import numpy as np
import pytest
import torch

import anyconv as ac
from torch_oracle import assert_close, normal, twins


def smooth_resnet(nn):
    def normalized(inputs, outputs, size, stride=1):
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.body = nn.Sequential(
                *normalized(inputs, outputs, 3, stride), nn.SiLU(), *normalized(outputs, outputs, 3)
            )
            self.shortcut = nn.Sequential(*normalized(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

        def forward(self, x):
            return nn.F.silu(self.body(x) + self.shortcut(x))

    stem = [*normalized(3, 16, 7, 2), nn.SiLU(), nn.AvgPool2d(3, 2, 1)]
    return nn.Sequential(
        *stem, Block(16, 16, 1), Block(16, 32, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)
    )


@pytest.mark.optimized_builds
def test_ten_sgd_steps_track_float64_pytorch(place):
    ours, theirs = twins(smooth_resnet)
    start, y = ours.state_dict(), np.arange(4)
    session, options = place.session(ours), {"loss": ac.losses.CrossEntropy(), "optimizer": ac.optim.SGD(0.05, 0.9)}
    their_optimizer = torch.optim.SGD(theirs.parameters(), 0.05, 0.9)
    for step in range(10):
        x = normal(4, 3, 32, 32, seed=step)
        their_optimizer.zero_grad()
        expected = torch.nn.functional.cross_entropy(theirs(torch.tensor(x).double()), torch.tensor(y))
        expected.backward()
        their_optimizer.step()
        assert session.train_step(x, y, **options) == pytest.approx(expected.item(), rel=1e-5)
    for name, array in ours.state_dict().items():
        expected = theirs.state_dict()[name].numpy()
        assert_close(array, expected, what=name)
        assert_close(array - start[name], expected - start[name], 1e-3, f"the update of {name}")
