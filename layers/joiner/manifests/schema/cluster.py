"""joiner.dev/v1 Cluster."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt

from joiner.manifests.schema.base import Document, LabelKey, Metadata, Name, Quantity, Schema, Text, matching


class ClusterMetadata(Metadata):
    name: Annotated[
        Text, matching(r"[0-9A-Za-z][A-Za-z0-9_-]{0,99}", "an EKS cluster's name: use letters, digits, '-' and '_'")
    ]


class PoolSettings(Schema):
    limits: dict[LabelKey, Quantity] = {}
    spot_percent: Annotated[StrictInt, Field(ge=0, le=100)] | None = None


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


class Cluster(Document):
    metadata: ClusterMetadata
    spec: ClusterSpec = ClusterSpec()
