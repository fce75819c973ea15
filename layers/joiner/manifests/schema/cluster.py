"""joiner.dev/v1 Cluster."""

from ipaddress import IPv4Network
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, StrictInt, model_validator

from joiner.manifests.findings import quoted
from joiner.manifests.schema import policies
from joiner.manifests.schema.base import (
    REGION,
    Document,
    Duration,
    LabelKey,
    Metadata,
    Name,
    Quantity,
    Schema,
    Text,
    matching,
    parsed_by,
)
from joiner.model.config.cluster import JOIN_WAIT_SECONDS
from joiner.model.config.deployment import PRICING_REGIONS
from joiner.model.k8s.quantities import parse_duration


def _short_wait(text: str) -> str:
    if parse_duration(text) > 60:
        raise ValueError(f"{quoted(text)} would keep pods from ready nodes for too long; write at most 60s")
    return text


class ClusterMetadata(Metadata):
    name: Annotated[
        Text, matching(r"[0-9A-Za-z][A-Za-z0-9_-]{0,99}", "an EKS cluster's name: use letters, digits, '-' and '_'")
    ]


ModeName = Literal["active", "shadow", "handBack"]


class PoolSettings(Schema):
    mode: ModeName | None = None
    limits: dict[LabelKey, Quantity] = {}
    spot_percent: Annotated[StrictInt, Field(ge=0, le=100)] | None = None
    min_saving_per_pod: Annotated[float, Field(strict=True, ge=0, le=1000)] | None = None
    on_demand_floor: Annotated[StrictInt, Field(ge=0, le=10**8)] = 0
    headroom: list[policies.Headroom] = []
    replace_on_rebalance: StrictBool = False
    utilization_threshold: Annotated[StrictInt, Field(ge=1, le=100)] | None = None


def _id(prefix: str) -> AfterValidator:
    return matching(rf"{prefix}-[0-9a-f]{{8,17}}", f"an id such as {prefix}-0123456789abcdef0")


def _arn(service: str, kind: str) -> AfterValidator:
    example = f"arn:aws:{service}:{'' if service == 'iam' else 'REGION'}:ACCOUNT:{kind}NAME"
    return matching(
        rf"arn:aws[a-z-]*:{service}:[a-z0-9-]*:(?:[0-9]{{12}}|aws):{kind}[\w+=,.@/-]+", f"an ARN such as {example}"
    )


IamName = Annotated[Text, matching(r"[\w+=,.@-]{1,128}", "a name in IAM; leave out the ARN and the path")]
SecurityGroupId = Annotated[Text, _id("sg")]


class Network(Schema):
    vpc: Annotated[Text, _id("vpc")]
    subnets: Annotated[list[Annotated[Text, _id("subnet")]], Field(min_length=1, max_length=16)]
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
    route_tables: list[Annotated[Text, _id("rtb")]] = []
    cidrs: list[Annotated[Text, parsed_by(IPv4Network)]] = []

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.cluster_security_group or self.security_groups):
            raise ValueError(
                "set clusterSecurityGroup, to be opened to the functions; or securityGroups that it admits"
            )
        if {"s3", "dynamodb"} & set(self.endpoints) and not self.route_tables:
            raise ValueError("the s3 and dynamodb endpoints are routes; list the subnets' routeTables")
        if set(self.endpoints) - {"s3", "dynamodb"} and not self.cidrs:
            raise ValueError("an interface endpoint serves the whole VPC; list the VPC's cidrs")
        return self


class Existing(Schema):
    function_roles: dict[
        Literal["provision", "interrupt", "consolidate", "watch", "audit", "setup"],
        Annotated[Text, _arn("iam", "role/")],
    ] = {}
    node_role: IamName = ""
    instance_profiles: dict[IamName, IamName] = {}
    access_entries: list[IamName] = []
    permissions_boundary: Annotated[Text, _arn("iam", "policy/")] = ""
    ebs_keys: list[Annotated[Text, _arn("kms", "key/")]] = []

    @model_validator(mode="after")
    def _roles_differ(self) -> Self:
        if len(set(self.function_roles.values())) < len(self.function_roles):
            raise ValueError("two functions share a role, and a role has one access entry; give each its own")
        return self


class LivePools(Schema):
    enabled: StrictBool
    node_roles: list[IamName] = []
    ssm_parameters: list[Annotated[Text, matching(r"/[\w./*-]{1,1000}", "a parameter's path, as in /team/ami/*")]] = []


class ClusterSpec(Schema):
    region: Annotated[Text, matching(REGION, "a region such as us-east-1")] | None = None
    account: Annotated[Text, matching(r"[0-9]{12}", "a 12-digit AWS account")] | None = None
    kubernetes_version: Annotated[Text, matching(r"1\.[0-9]{2,3}", 'a Kubernetes version such as "1.34"')] | None = None
    mode: ModeName = "active"
    live_pools: LivePools = LivePools(enabled=False)
    triggers: list[Literal["watch", "audit"]] = ["watch"]
    limits: dict[LabelKey, Quantity] = {}
    pools: dict[Name, PoolSettings] = {}
    prefix_delegation: StrictBool = False
    ip_family: Literal["IPv4", "IPv6"] = "IPv4"
    time_zone: policies.TimeZone = "UTC"
    expiry: Literal["graceful", "forceful"] = "graceful"
    repair: StrictBool = True
    node_fee: Annotated[float, Field(strict=True, ge=0, le=1000)] = 0
    join_wait: Annotated[Duration, AfterValidator(_short_wait)] = f"{JOIN_WAIT_SECONDS}s"
    sleep: list[policies.Sleep] = []
    commitments: list[policies.Commitment] = []
    surge: policies.Surge = policies.Surge(namespaces=[])
    rollout: policies.Rollout = policies.Rollout()
    zones: policies.Zones = policies.Zones()
    network: Network | None = None
    existing: Existing = Existing()
    rbac: Literal["stack", "manual"] = "stack"
    alarm_topic: Annotated[Text, _arn("sns", "")] = ""
    log_retention_days: Literal[1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 3653] = 30

    @model_validator(mode="after")
    def _is_in_its_region(self) -> Self:
        for arn in filter(None, (self.alarm_topic, *self.existing.ebs_keys)) if self.region else ():
            if arn.split(":")[3] != self.region:
                raise ValueError(f"{arn} is not in {self.region}, where it has to be used; name one that is")
        if self.network and "pricing.api" in self.network.endpoints and self.region not in (None, *PRICING_REGIONS):
            raise ValueError(f"{self.region} has no pricing.api; take it out of network.endpoints")
        return self


class Cluster(Document):
    metadata: ClusterMetadata
    spec: ClusterSpec = ClusterSpec()
