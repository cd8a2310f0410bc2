import pytest

from anyconv.compiler import pipeline


@pytest.fixture
def plans(monkeypatch):
    """Grows by one entry for each plan that is compiled."""
    made, compile_ = [], pipeline._compile
    monkeypatch.setattr(pipeline, "_compile", lambda *arguments: made.append(1) or compile_(*arguments))
    return made
