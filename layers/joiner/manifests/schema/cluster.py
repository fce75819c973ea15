"""The schema of the joiner.dev/v1 Cluster, which holds Joiner's own settings. docs/manifests.md lists the fields."""

import re
from ipaddress import IPv4Network
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StrictBool, StrictInt, model_validator

from joiner.manifests.findings import quoted
from joiner.manifests.schema import policies
from joiner.manifests.schema.base import (
    Document,
    Duration,
    LabelKey,
    Metadata,
    Name,
    Pattern,
    Quantity,
    Schema,
    Text,
    matching,
    parsed_by,
)
from joiner.model.config.cluster import JOIN_WAIT_SECONDS, VM_MEMORY_OVERHEAD
from joiner.model.config.deployment import PRICING_REGIONS
from joiner.model.k8s.labels import REGION_PATTERN
from joiner.model.k8s.quantities import parse_duration

_GATEWAY_ENDPOINTS = {"s3", "dynamodb"}  # every other VPC endpoint is an interface endpoint
_OTLP_GRPC_PORT = 4317


def _check_join_wait(text: str) -> str:
    if parse_duration(text) > 60:
        raise ValueError(f"{quoted(text)} would keep pods from ready nodes for too long; write at most 60s")
    return text


def _check_share(share: float) -> float:
    if not 0 <= share < 1:
        raise ValueError(f"{share:g} is not a share of the memory; as in Karpenter, write 0.075 for 7.5%")
    return share


class ClusterMetadata(Metadata):
    """The Cluster's metadata. Its name is the EKS cluster's, which allows more than a Kubernetes name does."""

    name: Annotated[
        Text, matching(r"[0-9A-Za-z][A-Za-z0-9_-]{0,99}", "an EKS cluster's name: use letters, digits, '-' and '_'")
    ]


ModeName = Literal["active", "shadow", "handBack"]


class Standby(Schema):
    """A pool's standby: stopped instances that start sooner than new ones boot."""

    nodes: Annotated[StrictInt, Field(ge=0, le=100)]
    instance_type: Annotated[Text, matching(r"[a-z0-9-]+\.[a-z0-9-]+", "an instance type such as m7i.2xlarge")]
    images: Annotated[
        list[Annotated[Text, matching(r"[A-Za-z0-9][A-Za-z0-9._:/@-]{0,511}", "an image such as example.com/app:1.4")]],
        Field(max_length=20),
    ] = []


class PoolSettings(Schema):
    """An entry of spec.pools: the settings of one pool that Karpenter's NodePool has no field for."""

    mode: ModeName | None = None
    limits: dict[LabelKey, Quantity] = {}
    spot_percent: Annotated[StrictInt, Field(ge=0, le=100)] | None = None
    min_saving_per_pod: Annotated[float, Field(strict=True, ge=0, le=1000)] | None = None  # dollars an hour
    on_demand_floor: Annotated[StrictInt, Field(ge=0, le=10**8)] = 0  # vCPUs
    headroom: list[policies.Headroom] = []
    replace_on_rebalance: StrictBool = False
    utilization_threshold: Annotated[StrictInt, Field(ge=1, le=100)] | None = None  # percent
    optimize_for: Literal["price", "performance"] = "price"
    min_cpu_speed: Annotated[float, Field(strict=True, gt=0, le=10)] | None = None  # a vCPU of c7i has a speed of 1
    standby: Standby | None = None


def _resource_id(prefix: str) -> Pattern:
    """Returns a validator for an EC2 resource id, such as vpc-0123456789abcdef0."""
    return matching(rf"{prefix}-[0-9a-f]{{8,17}}", f"an id such as {prefix}-0123456789abcdef0")


def _arn(service: str, resource_prefix: str) -> Pattern:
    """Returns a validator for an ARN of `service` whose resource starts with `resource_prefix`, such as "role/"."""
    region = "" if service == "iam" else "REGION"
    example = f"arn:aws:{service}:{region}:ACCOUNT:{resource_prefix}NAME"
    return matching(
        rf"arn:aws[a-z-]*:{service}:[a-z0-9-]*:(?:[0-9]{{12}}|aws):{resource_prefix}[\w+=,.@/-]+",
        f"an ARN such as {example}",
    )


def _region_of(arn: str) -> str:
    return arn.split(":")[3]  # arn:partition:service:region:account:resource


IamName = Annotated[Text, matching(r"[\w+=,.@-]{1,128}", "a name in IAM; leave out the ARN and the path")]
SecurityGroupId = Annotated[Text, _resource_id("sg")]


class Network(Schema):
    """spec.network: the VPC to run Joiner's functions in, and the VPC endpoints to create there."""

    vpc: Annotated[Text, _resource_id("vpc")]
    subnets: Annotated[list[Annotated[Text, _resource_id("subnet")]], Field(min_length=1, max_length=16)]
    cluster_security_group: SecurityGroupId = ""
    security_groups: Annotated[list[SecurityGroupId], Field(max_length=5)] = []
    endpoints: list[
        Literal[
            "ec2",
            "eks",
            "ssm",
            "events",
            "s3",
            "dynamodb",
            "pricing.api",
            "ecr.api",
            "ecr.dkr",
            "sts",
            "arc-zonal-shift",
        ]
    ] = []
    route_tables: list[Annotated[Text, _resource_id("rtb")]] = []
    cidrs: list[Annotated[Text, parsed_by(IPv4Network)]] = []

    @model_validator(mode="after")
    def _check_connectivity(self) -> Self:
        if not (self.cluster_security_group or self.security_groups):
            raise ValueError(
                "set clusterSecurityGroup, to be opened to the functions; or securityGroups that it admits"
            )
        if set(self.endpoints) & _GATEWAY_ENDPOINTS and not self.route_tables:
            raise ValueError("the s3 and dynamodb endpoints are routes; list the subnets' routeTables")
        if set(self.endpoints) - _GATEWAY_ENDPOINTS and not self.cidrs:
            raise ValueError("an interface endpoint serves the whole VPC; list the VPC's cidrs")
        return self


class Existing(Schema):
    """spec.existing: IAM, EKS and KMS resources that already exist, for the stack to use."""

    function_roles: dict[
        Literal["provision", "interrupt", "consolidate", "watch", "audit", "setup", "export"],
        Annotated[Text, _arn("iam", "role/")],
    ] = {}
    node_role: IamName = ""
    instance_profiles: dict[IamName, IamName] = {}
    access_entries: list[IamName] = []
    permissions_boundary: Annotated[Text, _arn("iam", "policy/")] = ""
    ebs_keys: list[Annotated[Text, _arn("kms", "key/")]] = []

    @model_validator(mode="after")
    def _check_roles_differ(self) -> Self:
        if len(set(self.function_roles.values())) < len(self.function_roles):
            raise ValueError("two functions share a role, and a role has one access entry; give each its own")
        return self


class LivePools(Schema):
    """spec.livePools: whether pools and classes are also read from the cluster, and what those classes may use."""

    enabled: StrictBool
    node_roles: list[IamName] = []
    ssm_parameters: list[Annotated[Text, matching(r"/[\w./*-]{1,1000}", "a parameter's path, as in /team/ami/*")]] = []


class Scheduler(Schema):
    """spec.scheduler: how the cluster's kube-scheduler is configured, for commands that cannot ask EKS."""

    scoring: Literal["LeastAllocated", "MostAllocated"] = "LeastAllocated"


def _check_receiver_url(text: str) -> str:
    """Accepts the URL of an OTLP receiver. A message never quotes it, as it may hold a password."""
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or not re.fullmatch(r"[!-~]{1,2000}", text):
        raise ValueError("is not a URL such as https://otlp.example.com/v1/metrics")
    if url.username is not None:
        raise ValueError("holds credentials, which would be logged; put them in headersParameter")
    if not url.path.strip("/"):
        raise ValueError("has no path; write the whole URL of OTLP over HTTP, which mostly ends in /v1/metrics")
    if url.port == _OTLP_GRPC_PORT:
        raise ValueError(f"has the port of OTLP over gRPC; Joiner sends HTTP, whose port is {_OTLP_GRPC_PORT + 1}")
    return text


class Otlp(Schema):
    """spec.otlp: the OpenTelemetry receiver that metrics are pushed to."""

    endpoint: Annotated[Text, AfterValidator(_check_receiver_url)]
    headers_parameter: Annotated[Text, matching(r"/[\w./-]{1,1000}", "an SSM parameter's path, as in /team/otlp")] = ""
    temporality: Literal["cumulative", "delta"] = "cumulative"


# The characters that every service of the stack allows in a tag.
_TAG_RULE = "letters, digits, spaces and _ . : / = + - @"
TagKey = Annotated[
    Text,
    matching(r"(?![aA][wW][sS]:)[\w .:/=+@-]{1,128}", f"a tag's key: use up to 128 {_TAG_RULE}, and no aws: prefix"),
]
TagValue = Annotated[Text, matching(r"[\w .:/=+@-]{1,256}", f"a tag's value: use 1 to 256 {_TAG_RULE}")]


class ClusterSpec(Schema):
    region: Annotated[Text, matching(REGION_PATTERN, "a region such as us-east-1")] | None = None
    account: Annotated[Text, matching(r"[0-9]{12}", "a 12-digit AWS account")] | None = None
    kubernetes_version: Annotated[Text, matching(r"1\.[0-9]{2,3}", 'a Kubernetes version such as "1.34"')] | None = None
    mode: ModeName = "active"
    live_pools: LivePools = LivePools(enabled=False)
    triggers: list[Literal["watch", "audit"]] = ["watch"]
    limits: dict[LabelKey, Quantity] = {}
    pools: dict[Name, PoolSettings] = {}
    prefix_delegation: StrictBool = False
    reserved_enis: Annotated[StrictInt, Field(ge=0, le=15)] = Field(default=0, alias="reservedENIs")
    pod_network: Literal["vpc", "overlay"] = "vpc"
    preference_policy: Literal["Respect", "Ignore"] = "Respect"
    min_values_policy: Literal["Strict", "BestEffort"] = "Strict"
    vm_memory_overhead_percent: Annotated[float, Field(strict=True), AfterValidator(_check_share)] = VM_MEMORY_OVERHEAD
    ip_family: Literal["IPv4", "IPv6"] = "IPv4"
    time_zone: policies.TimeZone = "UTC"
    expiry: Literal["graceful", "forceful"] = "graceful"
    repair: StrictBool = True
    node_fee: Annotated[float, Field(strict=True, ge=0, le=1000)] = 0  # dollars an hour for each node
    placement: Literal["scheduler", "bind"] = "scheduler"
    scheduler: Scheduler = Scheduler()
    join_wait: Annotated[Duration, AfterValidator(_check_join_wait)] = f"{JOIN_WAIT_SECONDS}s"
    sleep: list[policies.Sleep] = []
    commitments: list[policies.Commitment] = []
    surge: policies.Surge = policies.Surge(namespaces=[])
    steer_scale_in: policies.SteerScaleIn = policies.SteerScaleIn(namespaces=[])
    rollout: policies.Rollout = policies.Rollout()
    zones: policies.Zones = policies.Zones()
    network: Network | None = None
    existing: Existing = Existing()
    rbac: Literal["stack", "manual"] = "stack"
    tags: Annotated[dict[TagKey, TagValue], Field(max_length=50)] = {}
    otlp: Otlp | None = None
    alarm_topic: Annotated[Text, _arn("sns", "")] = ""
    # The periods that CloudWatch Logs accepts.
    log_retention_days: Literal[1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 3653] = 30

    @model_validator(mode="after")
    def _check_region(self) -> Self:
        if self.region is None:
            return self
        for arn in (self.alarm_topic, *self.existing.ebs_keys):
            if arn and _region_of(arn) != self.region:
                raise ValueError(f"{arn} is not in {self.region}, where it has to be used; name one that is")
        wants_pricing_endpoint = self.network is not None and "pricing.api" in self.network.endpoints
        if wants_pricing_endpoint and self.region not in PRICING_REGIONS:
            raise ValueError(f"{self.region} has no pricing.api; take it out of network.endpoints")
        return self


class Cluster(Document):
    metadata: ClusterMetadata
    spec: ClusterSpec = ClusterSpec()
