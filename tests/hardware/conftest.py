import pytest

from placements import opencl_device


@pytest.fixture
def device():
    return opencl_device()
