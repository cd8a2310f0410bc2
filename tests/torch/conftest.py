import logging

import pytest
import torch

# Or pytest gives it a handler, for which Dynamo formats a record of all that it does.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def _fresh_pytorch():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def logged(caplog):
    """Gives anyconv's log lines so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.name == "anyconv"]
