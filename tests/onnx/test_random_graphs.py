import pytest

import anyconv as ac
from onnx_oracle import runtime, saved
from random_graphs import assert_agree, random_graph


def test_random_graphs_agree_with_onnx_runtime(place):
    first = sum(place.name.encode())  # so that each place meets other graphs
    steps = 12 if place.share == 1 else 5  # each costs OpenCL a compilation
    for seed in place.cases(8):
        model, inputs = random_graph(first + seed, steps)
        assert_agree(place.session(model).run(*inputs), runtime(model)(*inputs), f"seed {first + seed}")


@pytest.mark.parametrize("seed", range(10))
def test_a_random_graph_means_the_same_when_saved_again(seed, tmp_path):
    model, inputs = random_graph(seed)
    assert_agree(runtime(saved(ac.load(model), tmp_path))(*inputs), runtime(model)(*inputs))
