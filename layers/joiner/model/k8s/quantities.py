"""Kubernetes quantities and Go durations. CPU is counted in millicores, everything else in whole units."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

Resources = dict[str, int]

CPU = "cpu"
MEMORY = "memory"
PODS = "pods"
EPHEMERAL_STORAGE = "ephemeral-storage"
EFA = "vpc.amazonaws.com/efa"
# A host port is a resource. Listening on every address takes all of it, and on one address a single unit.
HOST_PORT_PREFIX = "hostport:"
WHOLE_PORT = 1000
ATTACH_PREFIX = "attach:"  # followed by a CSI driver: its volumes on one node
_NO_ATTACH_LIMIT = 10**6
NODES = "nodes"  # this and the next appear only in limits
HOURLY_COST = "hourlyCost"
SPOT_CPU = "spot:cpu"  # this and the next are limits that change how a node is paid for, and never keep a pod waiting
COMMITMENT_PREFIX = "commitment:"

MIB = 2**20
GIB = 2**30
MICRODOLLARS = 10**6
_LARGEST = 2**62  # Kubernetes saturates too, and this fits the planner's integers

_SUFFIXES = {
    **{prefix + "i": Fraction(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
    **{prefix: Fraction(1000) ** power for power, prefix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
}
_QUANTITY = re.compile(r"\+?([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE]([+-]?[0-9]{1,2})|([A-Za-z]{0,2}))")
_DURATION_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?)(ms|h|m|s)")
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}


@lru_cache(maxsize=4096)
def parse_thousandths(quantity: str) -> int:
    """A quantity in thousandths of a unit, rounded up as the API server does."""
    match = _QUANTITY.fullmatch(quantity)
    if not match or (match[3] or "") not in _SUFFIXES:
        raise ValueError(f"{quantity!r} is not a quantity; write a number with an optional suffix, as in 500m or 2Gi")
    scale = Fraction(10) ** int(match[2]) if match[2] else _SUFFIXES[match[3]]
    return math.ceil(Fraction(match[1]) * scale * 1000)


def from_thousandths(resource: str, thousandths: int) -> int:
    return min(thousandths if resource == CPU else -(-thousandths // 1000), _LARGEST)


def parse_amount(resource: str, quantity: str) -> int:
    return from_thousandths(resource, parse_thousandths(quantity))


def describe(resource: str, amount: int) -> str:
    """An amount in words, such as "2.5 CPU" or "4Gi memory"."""
    if resource == CPU:
        return f"{amount / 1000:.10g} CPU"
    if resource == HOURLY_COST:
        return f"${amount / MICRODOLLARS:.10g}/h"
    if resource in (MEMORY, EPHEMERAL_STORAGE) or resource.startswith("hugepages-"):
        size = f"{round(amount / GIB, 2):.10g}Gi" if amount >= GIB else f"{amount / MIB:.4g}Mi"
        return f"{size} {resource}"
    return f"{amount} {resource.removeprefix(ATTACH_PREFIX)}" + " volumes" * resource.startswith(ATTACH_PREFIX)


def default_allocatable(resource: str) -> int:
    """How much of a resource a node has where its allocatable does not say."""
    return (
        WHOLE_PORT if resource.startswith(HOST_PORT_PREFIX) else _NO_ATTACH_LIMIT * resource.startswith(ATTACH_PREFIX)
    )


def add(total: Resources, more: Mapping[str, int], times: int = 1) -> None:
    for resource, amount in more.items():
        total[resource] = total.get(resource, 0) + amount * times


def parse_duration(text: str) -> float:
    """Seconds in a duration such as 1h30m."""
    if not text or _DURATION_PART.sub("", text):
        raise ValueError(f"{text!r} is not a duration; use the units h, m and s, as in 720h or 1m30s")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
