import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import anyconv as ac
from anyconv.graph import limits
from graph.past_the_limits import Function, chained_ifs, repeated
from onnx_oracle import build, node, saved, shaped

ONES = np.ones(1, np.float32)


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_a_model_past_a_limit_is_refused_by_its_name_under_caps_on_memory_and_time():
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1", "ANYCONV_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "-m", "graph.past_the_limits"], env=environment)
    refusals = [(limit, message) for limit, messages in json.loads(printed).items() for message in messages]
    assert refusals
    assert [(limit, message) for limit, message in refusals if f"the limit for {limit} is" not in message] == []


def test_a_model_at_the_limits_of_nesting_runs_and_is_saved_and_copied(tmp_path):
    inner = ac.load(shaped(chained_ifs(limits.MAX_BRANCHING), **{f"t{limits.MAX_BRANCHING}": (1,)}))
    model = repeated(ac.Sequential, inner, limits.MAX_NESTING - 1)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert ac.Session(each).run(ONES).tolist() == [1]
    assert ac.Session(saved(model, tmp_path, input_shapes=[(1,)])).run(ONES).tolist() == [1]


def test_a_tensor_at_the_limit_of_rank_is_computed():
    x = np.float32([1, 2]).reshape((2,) + (1,) * (limits.MAX_RANK - 1))
    nodes = [node("Transpose", "x", "t"), node("Add", "x t", "sums"), node("Tile", "sums twice")]
    model = build(nodes, {"x": None}, stored={"twice": [2] + [1] * (limits.MAX_RANK - 1)})
    assert ac.Session(model).run(x).squeeze().tolist() == [[2, 3], [3, 4]] * 2


def test_only_the_constants_that_are_kept_count_towards_their_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED_BYTES", 10**6)
    tenth = np.ones(25_000, np.float32)
    dropped = Function(lambda _, x: x + repeated(lambda constant: -constant, ac.ops.exp(tenth * 0), 20))
    assert ac.Session(dropped).run(ONES).tolist() == [2] * 25_000
    with pytest.raises(ac.ModelError, match="all constants"):
        ac.Session(Function(lambda _, x: repeated(lambda y: y + tenth, x, 20))).run(ONES)
