"""The pool that the demo and a bare `joiner sandbox` use, and the demo's workloads."""

from pathlib import Path

POOLS = Path(__file__).parent / "pools.yaml"
WORKLOADS = Path(__file__).parent / "workloads.yaml"
