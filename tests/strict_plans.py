"""Makes a fault in a plan fail the test. In production it only drops the pods at fault, which a test could miss."""

import pytest

from joiner.planning import planner
from joiner.planning.validation.launches import validate_launches


@pytest.fixture(autouse=True)
def strict_plans(monkeypatch):
    monkeypatch.setattr(planner, "without_faults", validate_launches)
