"""EC2's instance types from the list that ships with moto, for commands and tests that have no AWS account to ask."""

import gzip
import importlib.util
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from joiner.aws import instance_types
from joiner.aws.clients import Json
from joiner.model.ec2.catalog import InstanceType

DEFAULT_ZONES = ("us-east-1a", "us-east-1b", "us-east-1c")


@cache
def descriptions() -> dict[str, Json]:
    """Returns each instance type as DescribeInstanceTypes describes it, by name.

    moto's data file is read directly, because importing moto's EC2 takes seconds.
    """
    spec = importlib.util.find_spec("moto")
    assert spec is not None and spec.origin is not None  # noqa: PT018
    with gzip.open(Path(spec.origin).parent / "ec2" / "resources" / "instance_types.json.gz") as file:
        return dict(json.load(file))


def types(zones: Sequence[str] = DEFAULT_ZONES) -> dict[str, InstanceType]:
    """Returns the instance types by name, each offered in all of `zones`. The caller may change the dict."""
    return dict(_cached_types(tuple(zones)))


@cache
def _cached_types(zones: tuple[str, ...]) -> dict[str, InstanceType]:
    return instance_types.from_descriptions(descriptions().values(), dict.fromkeys(descriptions(), zones))
