import logging

import pytest


@pytest.fixture(autouse=True)
def untraced_tracer(monkeypatch):
    """torch describes each of its steps at length if this logger has a handler, and pytest gives it one."""
    logger = logging.getLogger("torch.__trace")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "addHandler", lambda handler: None)
