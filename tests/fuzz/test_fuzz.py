import sys

import pytest

if sys.platform != "linux":
    pytest.skip("the driver's caps are Linux's", allow_module_level=True)

from fuzz import driver


@pytest.mark.parametrize("name", driver.TARGETS)
def test_a_slice_of_each_target_ends_in_results_and_errors_alone(name, tmp_path):
    target, outcomes = driver.load(name), set()
    for seed in range(target.SLICE):
        print(f'make fuzz ARGS="{name} --replay {seed}"')
        (folder := tmp_path / str(seed)).mkdir()
        outcomes.add(driver.run_case(target, seed, folder))
    assert "result" in outcomes, "no case gets past the first check"


def test_the_driver_outlives_and_reports_every_kind_of_fault():
    tally = driver.fuzz("fuzz.misbehaving", 60, cases=7, caps=driver.Caps(case_seconds=0.3))
    assert tally.outcomes == {"result": 1, "error": 1, "fault": 5}
    seeds = {place.partition(" at ")[0]: seeds for place, (_, seeds) in tally.faults.items()}
    assert seeds == {"KeyError": [2, 3], "MemoryError": [4], "crash (-11)": [5], "hang": [6]}
