"""Joiner's own Lambda bill for an idle cluster, and how much it reads from the API server."""

import time
from collections.abc import Iterator
from pathlib import Path

from bench import steady
from bench.results import Row
from bench.traffic import Traffic
from joiner.kube.api import PODS
from joiner_functions.routes import FUNCTIONS

_DOLLARS_PER_GB_SECOND = 0.0000133334  # arm64, in us-east-1
_DOLLARS_PER_REQUEST = 0.2e-6
_TICKS_A_MONTH = 730 * 60
_MINUTES = 60  # which take in one refresh of spot prices


def run(data: Path | None) -> Iterator[Row]:
    with steady.cluster(data) as box:
        box.tick("provision", "consolidate")
        total = dict.fromkeys(("provision", "consolidate"), 0.0)
        ticks, watch = Traffic(), Traffic()
        for _ in range(_MINUTES):
            box.clock.jump(60)
            for function in total:
                start = time.monotonic()
                with ticks.counted():
                    box.tick(function)
                total[function] += time.monotonic() - start
        start = time.monotonic()
        with watch.counted():
            box.tick("watch")
        seconds = {name: taken / _MINUTES for name, taken in total.items()} | {"watch": time.monotonic() - start}
        assert not box.lambdas.logs("Removal planned")
        list_bytes = len(box.kube.transport.request("GET", PODS))
    dollars = {name: _a_month(name, taken) for name, taken in seconds.items()}
    for name, taken in seconds.items():
        yield {"Function": name, "Seconds a minute": round(taken, 2), "$ a month": round(dollars[name], 2)}
    yield {"Function": "all", "$ a month": round(sum(dollars.values()), 2)}
    yield {"Function": "all but watch", "$ a month": round(sum(dollars.values()) - dollars["watch"], 2)}
    yield {"Function": "all", "MB read in an hour": round((ticks.total + _MINUTES * watch.total) / 1e6)}
    yield {"Function": "two lists of pods a minute", "MB read in an hour": round(2 * _MINUTES * list_bytes / 1e6)}


def _a_month(function: str, seconds: float) -> float:
    gb_seconds = FUNCTIONS[function].memory_mb / 1024 * seconds
    return _TICKS_A_MONTH * (gb_seconds * _DOLLARS_PER_GB_SECOND + _DOLLARS_PER_REQUEST)
