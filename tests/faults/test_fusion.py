"""Graphs in which a usual fusion would change a value."""

import numpy as np
import torch

from torch_oracle import assert_close, check, normal, of_function, twins, wired

X = normal(2, 8, 6, 7)


def test_a_convolution_that_is_also_an_output_keeps_its_own_values(place):
    for wiring in (lambda m, F, x: (y := m.a(x), F.relu(y)), lambda m, F, x: (y := m.a(x), F.relu(m.norm_a(y)))):
        ours, theirs = twins(wired(wiring))
        for found, expected in zip(place.session(ours).run(X), theirs.eval()(torch.tensor(X).double()), strict=True):
            assert_close(found, expected)


def test_the_other_operand_of_a_fused_add_is_not_overwritten(place):
    check(wired(lambda m, F, x: F.cat([F.relu(m.b(y := m.a(x)) + y), y * 2], 1)), X, place=place)


def test_one_weight_folds_into_two_different_batch_norms(place):
    check(wired(lambda m, F, x: m.norm_a(m.a(x)) * m.norm_b(m.a(x))), X, place=place)


def test_zero_padding_counts_in_a_max_pool_after_it(place):
    check(of_function(lambda F, x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3)), -1 - np.abs(X), place=place)
