"""joiner.dev/v1 Cluster."""

import importlib.resources
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictBool, StrictInt

from joiner.manifests.findings import did_you_mean, quoted
from joiner.manifests.schema.base import Document, LabelKey, Metadata, Name, Quantity, Schema, Text, matching


def _known_zone(name: str) -> str:
    """From the list that ships in the layer, as a workstation's own can have names that Lambda lacks."""
    if name not in (zones := (importlib.resources.files("tzdata") / "zones").read_text().split()):
        raise ValueError(
            f"{quoted(name)} is not a time zone{did_you_mean(name, zones) or '; write one like Europe/Berlin'}"
        )
    return name


class ClusterMetadata(Metadata):
    name: Annotated[
        Text, matching(r"[0-9A-Za-z][A-Za-z0-9_-]{0,99}", "an EKS cluster's name: use letters, digits, '-' and '_'")
    ]


class PoolSettings(Schema):
    limits: dict[LabelKey, Quantity] = {}
    spot_percent: Annotated[StrictInt, Field(ge=0, le=100)] | None = None
    min_saving_per_pod: Annotated[float, Field(strict=True, ge=0, le=1000)] | None = None
    replace_on_rebalance: StrictBool = False
    utilization_threshold: Annotated[StrictInt, Field(ge=1, le=100)] | None = None


class ClusterSpec(Schema):
    region: Annotated[Text, matching(r"[a-z]{2,4}(?:-[a-z]+)+-[0-9]+", "a region such as us-east-1")] | None = None
    account: Annotated[Text, matching(r"[0-9]{12}", "a 12-digit AWS account")] | None = None
    kubernetes_version: Annotated[Text, matching(r"1\.[0-9]{2,3}", 'a Kubernetes version such as "1.34"')] | None = None
    mode: Literal["active", "shadow"] = "active"
    triggers: list[Literal["watch", "audit"]] = ["watch"]
    limits: dict[LabelKey, Quantity] = {}
    pools: dict[Name, PoolSettings] = {}
    prefix_delegation: StrictBool = False
    ip_family: Literal["IPv4", "IPv6"] = "IPv4"
    time_zone: Annotated[Text, AfterValidator(_known_zone)] = "UTC"
    expiry: Literal["graceful", "forceful"] = "graceful"
    repair: StrictBool = True


class Cluster(Document):
    metadata: ClusterMetadata
    spec: ClusterSpec = ClusterSpec()
