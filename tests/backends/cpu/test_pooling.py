import itertools

import numpy as np

from anyconv.ops.primitives import AVG_POOL, AVG_POOL_GRAD, MAX_POOL, MAX_POOL_GRAD
from anyconv.ops.window import slide
from backends.cpu.rig import integers, record, run_all
from differential import oracles


def random_cases(seed):
    rng = np.random.default_rng(seed)
    for case in range(32):
        kernel, stride, dilation = rng.integers(1, 4, 2), rng.integers(1, 4, 2), rng.integers(1, 3, 2)
        size = (kernel - 1) * dilation + 1 + rng.integers(0, 8, 2)
        geometry = (values.tolist() for values in (size, kernel, stride, dilation, rng.integers(0, 3, 4)))
        window = slide(*geometry, ceil_mode=bool(rng.integers(2)))
        if case % 4 == 0:  # windows that abut, with or without pixels left over
            window = slide((3 * kernel + rng.integers(0, 2, 2)).tolist(), kernel.tolist(), kernel.tolist())
        shape = int(rng.integers(1, 3)), int(rng.choice([1, 3, 17, 65]))
        yield (
            window,
            integers(rng, *shape, *window.input),
            integers(rng, *shape, *window.output),
            int(rng.choice([0, 3])),
        )


def test_max_pooling_takes_the_first_maximum_and_a_nan_is_one(engine):
    for window, x, grad, gap in random_cases(0):
        x.flat[::23], x[x == -3] = np.nan, -np.inf
        y, x_grad = oracles.max_pool(x, grad, window)
        for op, arrays, expected in [(MAX_POOL, [x], y), (MAX_POOL_GRAD, [x, grad], x_grad)]:
            for name, (found,) in run_all(engine, record(op, *arrays, window=window), arrays, gap):
                np.testing.assert_array_equal(found, expected, err_msg=f"{op} {name} {window}")


def test_average_pooling_divides_by_the_taps_that_count(engine):
    for (window, x, grad, gap), count_pads in zip(random_cases(1), itertools.cycle([False, True])):
        y, x_grad = oracles.average_pool(x, grad, window, count_pads)
        for op, array, expected in [(AVG_POOL, x, y), (AVG_POOL_GRAD, grad, x_grad)]:
            node = record(op, array, window=window, count_pads=count_pads)
            for name, (found,) in run_all(engine, node, [array], gap):
                np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6, err_msg=f"{op} {name} {window}")
