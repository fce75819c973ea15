"""The schema of an EC2NodeClass's kubelet block."""

import ipaddress
import re
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StrictBool, StrictInt

from joiner.manifests.findings import quoted
from joiner.manifests.schema.base import Duration, NonNegativeInt, Quantity, Schema, Text, parsed_by
from joiner.model.k8s.quantities import parse_thousandths


def _check_eviction_threshold(text: str) -> None:
    """Raises ValueError unless the text is a quantity or a percentage."""
    if not text.endswith("%"):
        parse_thousandths(text)
    elif not re.fullmatch(r"100(?:\.0+)?%|[0-9]{1,2}(?:\.[0-9]{1,6})?%", text):
        raise ValueError(f"{quoted(text)} is not a percentage from 0% to 100%")


EvictionSignal = Literal[
    "memory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "pid.available",
]
ReservedResources = dict[Literal["cpu", "memory", "ephemeral-storage", "pid"], Quantity]
EvictionThresholds = dict[EvictionSignal, Annotated[Text, parsed_by(_check_eviction_threshold)]]
Percent = Annotated[StrictInt, Field(ge=0, le=100)]


class Kubelet(Schema):
    """The kubelet's settings. Those that change a node's allocatable are taken into account in plans."""

    model_config = ConfigDict(extra="allow")  # for those in kubelet_passed_through.py

    cluster_dns: list[Annotated[Text, parsed_by(ipaddress.ip_address)]] = Field(default=[], alias="clusterDNS")
    """The addresses of the DNS servers that pods use."""
    max_pods: NonNegativeInt | None = None
    """The most pods on a node. By default it is as many as the node has addresses for."""
    pods_per_core: NonNegativeInt | None = None
    """The most pods for each vCPU."""
    system_reserved: ReservedResources = {}
    """The resources kept for the operating system."""
    kube_reserved: ReservedResources = {}
    """The resources kept for the kubelet and the container runtime."""
    eviction_hard: EvictionThresholds = {}
    """The thresholds below which the kubelet evicts pods at once."""
    eviction_soft: EvictionThresholds = {}
    """The thresholds below which it evicts pods after a grace period."""
    eviction_soft_grace_period: dict[EvictionSignal, Duration] = {}
    """The grace period of each soft threshold."""
    eviction_max_pod_grace_period: NonNegativeInt | None = None
    """The most seconds that a pod gets to stop after a soft threshold."""
    image_gc_high: Percent | None = Field(default=None, alias="imageGCHighThresholdPercent")
    """The disk usage at which unused images are deleted."""
    image_gc_low: Percent | None = Field(default=None, alias="imageGCLowThresholdPercent")
    """The disk usage at which that stops."""
    cpu_cfs_quota: StrictBool | None = Field(default=None, alias="cpuCFSQuota")
    """Whether CPU limits are enforced."""


VALIDATED_FIELDS = frozenset(field.alias or name for name, field in Kubelet.model_fields.items())
