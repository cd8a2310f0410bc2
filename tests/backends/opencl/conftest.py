import pytest

from anyconv.backends.opencl.context import DeviceContext
from anyconv.backends.opencl.driver import list_devices
from anyconv.backends.opencl.engine import OpenCLEngine


@pytest.fixture(scope="session")
def hardware():
    devices = list_devices()
    if not devices:
        pytest.skip("no OpenCL driver is installed")
    return devices[0]


@pytest.fixture(scope="session")
def engine(hardware):
    return OpenCLEngine(DeviceContext([hardware]), hardware, "opencl:0")
