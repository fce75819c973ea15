"""Reads an EKS cluster and its VPC with the user's credentials, for `init`, `doctor` and `adopt`."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from joiner.aws import eks
from joiner.aws.clients import Aws, Json
from joiner.kube import addons, karpenter
from joiner.kube.transport import HttpTransport
from joiner.model.config.cluster import ControlPlane
from joiner.model.config.deployment import FUNCTION_ENDPOINTS, NODE_ENDPOINTS, PRICING_REGIONS

# The targets of a default route that let a client with no public address reach the internet.
_EGRESS_TARGETS = ("NatGatewayId", "TransitGatewayId", "NetworkInterfaceId", "CoreNetworkArn")
# Searched for in the name and the images of each Deployment.
_AUTOSCALER_NAMES = re.compile(r"karpenter|cluster-autoscaler|castai-cluster-controller|ocean-controller")


class Autoscaler(NamedTuple):
    """Another node autoscaler that is running in the cluster."""

    description: str
    is_karpenter: bool


class EksCluster:
    """An EKS cluster, as the user's credentials see it. Nothing is requested until it is needed."""

    def __init__(self, aws: Aws, name: str) -> None:
        self.aws = aws
        self.name = name
        self.transport = HttpTransport(lambda: self.control_plane, lambda: eks.token(aws, name))

    @cached_property
    def description(self) -> Json:
        """The cluster as DescribeCluster returns it."""
        return dict(self.aws.call("eks", "describe_cluster", name=self.name)["cluster"])

    @cached_property
    def control_plane(self) -> ControlPlane:
        return eks.describe(self.aws, self.name)

    @property
    def account(self) -> str:
        """The id of the AWS account that owns the cluster."""
        return str(self.description["arn"].split(":")[4])

    @property
    def is_open_to_lambda(self) -> bool:
        """Whether a function outside any VPC can reach the API server."""
        network = self.description["resourcesVpcConfig"]
        return bool(network.get("endpointPublicAccess") and "0.0.0.0/0" in network.get("publicAccessCidrs", ()))

    @cached_property
    def node_roles(self) -> dict[str, str]:
        """The type of each access entry that is for nodes, such as EC2_LINUX, by the name of its IAM role."""
        types = {}
        for arn in self.aws.collect("eks", "list_access_entries", "accessEntries", clusterName=self.name):
            response = self.aws.call("eks", "describe_access_entry", clusterName=self.name, principalArn=arn)
            entry = response["accessEntry"]
            if entry["type"].startswith("EC2"):
                types[entry["principalArn"].rpartition("/")[2]] = entry["type"]
        return types

    def in_vpc(self, operation: str, key: str, *filters: Json, vpc: str = "") -> list[Json]:
        """Returns the items under `key` of an EC2 describe call, limited to one VPC: by default, the cluster's."""
        vpc_filter = {"Name": "vpc-id", "Values": [vpc or self.control_plane.vpc]}
        return self.aws.collect("ec2", operation, key, Filters=[vpc_filter, *filters])

    def route_tables(self, subnets: Iterable[str], vpc: str = "") -> dict[str, Json]:
        """Returns the route table of each subnet, by subnet id. A subnet with no association uses the main table."""
        associated = {}
        for table in self.in_vpc("describe_route_tables", "RouteTables", vpc=vpc):
            for association in table["Associations"]:
                key = "main" if association.get("Main") else association.get("SubnetId")
                associated[key] = table
        return {subnet: associated.get(subnet) or associated["main"] for subnet in subnets}

    def all_have_nat(self, subnets: Iterable[str], vpc: str = "") -> bool:
        """Whether a function could reach the internet from every one of the subnets.

        An internet gateway does not count, because a function has no public address.
        """
        tables = self.route_tables(subnets, vpc).values()
        return all(default_route(table).keys() & _EGRESS_TARGETS for table in tables)

    def missing_endpoints(self, vpc: str = "") -> list[str]:
        """Returns the services that the functions or the nodes call, and for which the VPC has no endpoint."""
        endpoints = self.in_vpc("describe_vpc_endpoints", "VpcEndpoints", vpc=vpc)
        present = {endpoint["ServiceName"].removeprefix("cn.") for endpoint in endpoints}  # as some are named in China
        needed = [*FUNCTION_ENDPOINTS, *NODE_ENDPOINTS]
        if self.aws.region in PRICING_REGIONS:
            needed.append("pricing.api")
        return [name for name in dict.fromkeys(needed) if f"com.amazonaws.{self.aws.region}.{name}" not in present]

    def kube(self, method: str, path: str, body: object = None) -> Any:
        """Sends a request to the API server, and returns the decoded response."""
        return json.loads(self.transport.request(method, path, body))

    def addons(self) -> list[Json]:
        """Returns the DaemonSets, Karpenter's Deployment, and the ConfigMaps that hold the settings of either."""

        def listed(kind: str, path: str) -> list[Json]:
            return [item | {"kind": kind} for item in self.kube("GET", path)["items"]]

        workloads = listed("DaemonSet", "/apis/apps/v1/daemonsets")
        workloads += filter(addons.is_karpenter, listed("Deployment", "/apis/apps/v1/deployments"))
        paths = (
            f"/api/v1/namespaces/{namespace}/configmaps/{name}" for namespace, name in addons.config_maps_of(workloads)
        )
        return [*workloads, *filter(None, (karpenter.get(self.transport, path) for path in paths))]

    def other_autoscalers(self) -> list[Autoscaler]:
        """Returns EKS Auto Mode if it is on, and each Deployment of a known autoscaler that has replicas."""
        autoscalers = []
        if self.description.get("computeConfig", {}).get("enabled"):
            autoscalers.append(Autoscaler("EKS Auto Mode", is_karpenter=False))
        for deployment in self.kube("GET", "/apis/apps/v1/deployments")["items"]:
            metadata = deployment["metadata"]
            images = [container["image"] for container in deployment["spec"]["template"]["spec"]["containers"]]
            if deployment["spec"]["replicas"] and _AUTOSCALER_NAMES.search(" ".join([metadata["name"], *images])):
                name = f"{metadata['namespace']}/{metadata['name']}"
                autoscalers.append(Autoscaler(f"Deployment {name}", is_karpenter="karpenter" in name))
        return autoscalers


def default_route(table: Json) -> Json:
    """Returns the route table's route for 0.0.0.0/0, or an empty dict."""
    return next((route for route in table["Routes"] if route.get("DestinationCidrBlock") == "0.0.0.0/0"), {})
