import numpy as np
import pytest
import torch

import anyconv as ac
from torch_oracle import OURS, THEIRS, assert_close, check, normal, of_function, twins

RESIZES = [
    ((2, 17, 5, 7), {"scale_factor": 2}),
    ((1, 72, 4, 3), {"scale_factor": 2, "mode": "bilinear"}),
    ((2, 3, 9, 20), {"scale_factor": (0.7, 1.5), "mode": "nearest-exact"}),
    ((2, 8, 5, 7), {"size": (13, 4), "mode": "bilinear", "align_corners": True}),
    ((1, 1, 1, 7), {"size": (3, 1), "mode": "bilinear"}),
    ((1, 5, 6, 7), {"scale_factor": 1.6, "mode": "bicubic", "recompute_scale_factor": True}),
    ((1, 5, 21, 30), {"size": (4, 7), "mode": "bicubic", "antialias": True}),
    ((1, 3, 21, 5), {"size": (8, 7), "mode": "bilinear", "antialias": True}),
    ((2, 5, 9), {"scale_factor": 2.5, "mode": "linear"}),
    ((2, 3, 3, 4, 5), {"size": (5, 3, 8), "mode": "trilinear"}),
    ((2, 6, 11, 7), {"size": (4, 9), "mode": "area"}),
]


def test_interpolation_and_its_gradient_match_pytorch(place):
    for case in place.cases(len(RESIZES)):
        shape, options = RESIZES[case]
        check(of_function(lambda F, x, options=options: F.interpolate(x, **options)), normal(*shape), place=place)


def pyramid(nn):
    """A resize with an add and a ReLU after it, and another that goes into a concatenation."""

    class Pyramid(nn.Module):
        def __init__(self):
            super().__init__()
            self.coarse, self.fine, self.head = nn.Conv2d(3, 37, 1, 2), nn.Conv2d(3, 37, 1), nn.Conv2d(74, 2, 1)
            self.nearest, self.smooth = nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=2, mode="bilinear")

        def forward(self, x):
            fine, coarse = self.fine(x), self.coarse(x)
            return self.head(nn.F.cat([nn.F.relu(fine + self.smooth(coarse)), self.nearest(coarse)], 1))

    return Pyramid()


def test_a_resize_takes_the_add_that_follows_and_needs_no_copy():
    x = normal(2, 3, 6, 8)
    rows = check(pyramid, x).explain(x)
    assert [row.op for row in rows if row.layer in ("smooth", "nearest")] == ["resample"] * 2
    assert "concat" not in [row.op for row in rows]


def test_a_resize_with_an_epilogue_matches_pytorch(place):
    def forward(F, x, skip):
        return F.sigmoid(F.interpolate(x, size=(6, 5), mode="bilinear") + skip)[:, 1:]

    check(of_function(forward), normal(2, 36, 3, 4), normal(2, 36, 6, 5), place=place)


def unpooling(spatial, kernel, stride, padding):
    def build(nn):
        class Unpooling(nn.Module):
            def __init__(self):
                super().__init__()
                self.pool = getattr(nn, f"MaxPool{spatial}d")(kernel, stride, padding, return_indices=True)
                self.unpool = getattr(nn, f"MaxUnpool{spatial}d")(kernel, stride, padding)

            def forward(self, x):
                y, indices = self.pool(x)
                return self.unpool(y * y, indices, x.shape)

        return Unpooling()

    return build


def test_max_unpooling_matches_pytorch_and_stays_on_the_device(place):
    cases = [((2, 3, 9, 8), (3, 2, 1)), ((2, 5, 7, 6), (2, 2, 0)), ((2, 3, 9), (2, 2, 1))]
    for shape, geometry in map(cases.__getitem__, place.cases(len(cases))):
        session = check(unpooling(len(shape) - 2, *geometry), normal(*shape), place=place)
        assert len({(row.device, row.backend is None) for row in session.explain(normal(*shape))}) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.MaxPool2d(3, 2, 1, (1, 2), return_indices=True, ceil_mode=True),
        lambda nn: nn.AdaptiveMaxPool2d((4, None), return_indices=True),
        lambda nn: nn.AdaptiveMaxPool2d(1, return_indices=True),
    ],
)
def test_indices_name_the_first_of_tied_maxima(build):
    x = np.round(normal(2, 3, 9, 10))
    x[0, 0, 4, 5], x[1, 1] = np.nan, -np.inf
    for ours, theirs in zip(ac.Session(build(OURS)).run(x), build(THEIRS)(torch.tensor(x)), strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda nn: nn.AdaptiveMaxPool2d((3, 11)), (2, 5, 7, 8)),
        (lambda nn: nn.AdaptiveMaxPool1d(4), (2, 5, 10)),
        (lambda nn: nn.AdaptiveAvgPool1d(4), (2, 5, 10)),
        (lambda nn: nn.AvgPool1d(3, 2, 1, True, False), (2, 5, 10)),
    ],
)
def test_adaptive_and_one_dimensional_pools_match_pytorch(build, shape):
    check(build, np.round(normal(*shape) * 2))


def test_average_pooling_undoes_average_unpooling():
    x = normal(2, 3, 4, 5)
    y = ac.Session(ac.layers.AvgUnpool2d((2, 3))).run(x)
    np.testing.assert_array_equal(y, x.repeat(2, 2).repeat(3, 3))


def test_an_embedding_matches_pytorch_and_its_padding_row_does_not_train(place):
    assert not ac.layers.Embedding(7, 5, -2).weight.data[5].any()
    ours, theirs = twins(lambda nn: nn.Embedding(7, 5, -2))
    ids, weights = np.array([[5, 0, 6, 0], [0, 5, 2, 2]]), normal(2, 4, 5)
    expected = theirs(torch.tensor(ids))
    (expected * torch.tensor(weights)).sum().backward()
    session = place.session(ours)
    assert_close(session.run(ids), expected)
    assert_close(session.run(ids.astype(np.uint8)), expected)
    assert_close(session.gradients(ids, weights, loss=lambda y, w: (y * w).sum())[1]["weight"], theirs.weight.grad)


@pytest.mark.parametrize("wrong", [7, -1])
def test_an_id_out_of_range_is_refused_in_every_run(wrong):
    class Shifted(ac.layers.Embedding):
        def forward(self, input):
            return super().forward(input[:, 1:])

    session = ac.Session(Shifted(7, 5))
    session.run(np.array([[99, 1]]))
    with pytest.raises(ac.ShapeError, match=f"Shifted needs ids from 0 to 6, got {wrong}"):
        session.run(np.array([[0, wrong]]))
    with pytest.raises(ac.ShapeError, match=f"got {wrong}"):
        session.gradients(np.array([[0, wrong]]), loss=lambda y, _: y.sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either `size` or `scale_factor`"),
        ({"size": 3, "align_corners": True}, "cannot set align_corners"),
        ({"size": 3, "mode": "linear"}, "batch, channels, length"),
        ({"scale_factor": 0.1}, "cannot scale"),
        ({"size": 2**28}, "at most"),
    ],
)
def test_a_resize_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(ac.Error, match=message):
        ac.Session(ac.layers.Upsample(**options)).run(normal(1, 2, 4, 4))
