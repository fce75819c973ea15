"""Kubernetes quantities and Go durations. CPU is counted in millicores, everything else in whole units."""

import math
import re
from collections.abc import Mapping
from decimal import ROUND_CEILING, Context, Decimal
from fractions import Fraction
from functools import lru_cache

Resources = dict[str, int]  # amounts by resource name

CPU = "cpu"
MEMORY = "memory"
PODS = "pods"
EPHEMERAL_STORAGE = "ephemeral-storage"
EFA = "vpc.amazonaws.com/efa"
POD_ENI = "vpc.amazonaws.com/pod-eni"  # a pod with a security group of its own takes one
WINDOWS_ADDRESS = "vpc.amazonaws.com/PrivateIPv4Address"  # a Windows pod takes one
HUGE_PAGES_PREFIX = "hugepages-"

# Joiner models some scheduling rules as resources, so that packing needs no special case for them.
# A host port: listening on every address takes all WHOLE_PORT units of it, and listening on one address takes one.
HOST_PORT_PREFIX = "hostport:"
WHOLE_PORT = 1000
# A CSI driver's attach limit: the driver's name follows the prefix, and each attached volume takes one unit.
ATTACH_PREFIX = "attach:"
_NO_ATTACH_LIMIT = 10**6
# A DRA driver's devices, or those of them that a claim selects: see device_resources.py.
DEVICES_PREFIX = "devices:"
# The use of a DRA driver's devices. As with a host port, allocationMode: All takes the whole, and a count takes one.
DEVICE_USE_PREFIX = "device-use:"

# These appear only in limits.
NODES = "nodes"
HOURLY_COST = "hourlyCost"  # in microdollars
# These are soft limits: they change how a node is paid for, and never keep a pod pending.
SPOT_CPU = "spot:cpu"
COMMITMENT_PREFIX = "commitment:"

MIB = 2**20
GIB = 2**30
MICRODOLLARS = 10**6  # in one dollar
_LARGEST = 2**62  # larger amounts are clamped, as in Kubernetes, so that they fit the planner's 64-bit integers
# The most that a pod requests or a node has. It is beyond any instance, and thousands of it add up within 64 bits.
MAX_AMOUNT = 2**50

# The multiplier of each suffix: binary (Ki to Ei), and decimal (n to E).
_SUFFIXES = {
    **{prefix + "i": Fraction(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
    **{prefix: Fraction(1000) ** power for power, prefix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
}
# The groups are the number, and then either a decimal exponent or a suffix.
_QUANTITY = re.compile(r"\+?([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE]([+-]?[0-9]{1,2})|([A-Za-z]{0,2}))")
# The same with no limit on lengths. An exponent's groups are its sign and its digits.
_ANY_QUANTITY = re.compile(r"\+?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE]([+-]?)([0-9]+)|([A-Za-z]{0,2}))")
_MAX_EXPONENT_DIGITS = 9
_MAX_QUOTED_LENGTH = 80
_DURATION_PART = re.compile(r"([0-9]+(?:\.[0-9]+)?)(ms|d|h|m|s)")
DURATION_PATTERN = f"(?:{_DURATION_PART.pattern})+"
_DURATION = re.compile(DURATION_PATTERN)
_LONGEST_SECONDS = 2**63 // 10**9  # about 292 years, which is the most that a Go duration holds
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}


@lru_cache(maxsize=4096)
def parse_thousandths(quantity: str) -> int:
    """Returns a quantity in thousandths of a unit, rounded up as the API server does."""
    match = _QUANTITY.fullmatch(quantity)
    if not match or (match[3] or "") not in _SUFFIXES:
        raise _not_a_quantity(quantity)
    number, exponent, suffix = match.groups()
    scale = Fraction(10) ** int(exponent) if exponent else _SUFFIXES[suffix]
    return math.ceil(Fraction(number) * scale * 1000)


def saturated_thousandths(quantity: str) -> int:
    """Returns a quantity in thousandths of a unit, rounded up, and at most MAX_AMOUNT units.

    The API server accepts any number of digits and any exponent, so this reads the quantities of its objects.
    `parse_thousandths` is for Joiner's own settings, where such a number is a mistake.
    """
    match = _ANY_QUANTITY.fullmatch(quantity)
    if not match or (match[4] or "") not in _SUFFIXES:
        raise _not_a_quantity(quantity)
    number, sign, digits, suffix = match.groups(default="")
    exponent = digits.lstrip("0") or "0"
    if len(exponent) > _MAX_EXPONENT_DIGITS:
        exponent = "9" * _MAX_EXPONENT_DIGITS
    # A Decimal keeps its exponent apart, so a huge one costs nothing. With no traps, an overflow gives infinity.
    context = Context(prec=60, rounding=ROUND_CEILING, traps=[])
    scale = _SUFFIXES[suffix] * 1000
    scaled = context.multiply(context.create_decimal(f"{number}e{sign}{exponent}"), scale.numerator)
    return math.ceil(min(context.divide(scaled, scale.denominator), Decimal(MAX_AMOUNT * 1000)))


def _not_a_quantity(text: str) -> ValueError:
    if text.startswith("-"):
        advice = "it cannot be negative, so write 0 or more"
    else:
        advice = "write a number with an optional suffix"
    return ValueError(f"{_quoted(text)} is not a quantity; {advice}, as in 500m or 2Gi")


def _quoted(text: str) -> str:
    """Returns the text as a message shows it: in quotes, and cut short if it is long."""
    return repr(text) if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]!r}..."


def from_thousandths(resource: str, thousandths: int) -> int:
    """Converts thousandths to the resource's unit: millicores for CPU, and otherwise whole units, rounded up."""
    amount = thousandths if resource == CPU else divide_rounding_up(thousandths, 1000)
    return min(amount, _LARGEST)


def parse_amount(resource: str, quantity: str) -> int:
    """Returns a quantity such as "500m" or "2Gi" in the resource's unit."""
    return from_thousandths(resource, parse_thousandths(quantity))


def describe(resource: str, amount: int) -> str:
    """Returns an amount in words, such as "2.5 CPU" or "4Gi memory"."""
    if resource == CPU:
        return f"{amount / 1000:.10g} CPU"
    if resource == HOURLY_COST:
        return f"${amount / MICRODOLLARS:.10g}/h"
    if resource in (MEMORY, EPHEMERAL_STORAGE) or resource.startswith(HUGE_PAGES_PREFIX):
        size = f"{round(amount / GIB, 2):.10g}Gi" if amount >= GIB else f"{amount / MIB:.4g}Mi"
        return f"{size} {resource}"
    if resource.startswith(ATTACH_PREFIX):
        return f"{amount} {resource.removeprefix(ATTACH_PREFIX)} volumes"
    return f"{amount} {in_words(resource)}"


def in_words(resource: str) -> str:
    """Returns a resource's name as a message shows it."""
    if not resource.startswith(DEVICES_PREFIX):
        return resource
    driver, *selection = resource.removeprefix(DEVICES_PREFIX).split("/")
    if selection:
        return f"matching device(s) of DeviceClass {selection[0]}"
    return f"device(s) of the DRA driver {driver}"


def default_allocatable(resource: str) -> int:
    """Returns how much of a resource a node has when its allocatable does not list the resource."""
    if resource.startswith((HOST_PORT_PREFIX, DEVICE_USE_PREFIX)):
        return WHOLE_PORT
    if resource.startswith(ATTACH_PREFIX):
        return _NO_ATTACH_LIMIT
    return 0


def add(total: Resources, more: Mapping[str, int], times: int = 1) -> None:
    """Adds `more`, multiplied by `times`, to `total` in place."""
    for resource, amount in more.items():
        total[resource] = total.get(resource, 0) + amount * times


def parse_duration(text: str) -> float:
    """Returns the seconds in a duration such as 1h30m or 7d, up to the longest that Go can hold."""
    if not _DURATION.fullmatch(text):
        raise ValueError(f"{_quoted(text)} is not a duration; use the units d, h, m and s, as in 7d or 1m30s")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    return min(seconds, _LONGEST_SECONDS)


def divide_rounding_up(dividend: int, divisor: int) -> int:
    """Returns the quotient, rounded up. Unlike `math.ceil`, it is exact for any size of integer."""
    return (dividend + divisor - 1) // divisor
