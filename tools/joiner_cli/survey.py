"""Reading an EKS cluster with the user's own credentials, for `init` and `doctor`."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from joiner.aws import eks
from joiner.aws.clients import Aws, Json
from joiner.kube.transport import HttpTransport
from joiner.model.config.cluster import ControlPlane
from joiner.model.config.deployment import FUNCTION_ENDPOINTS, NODE_ENDPOINTS, PRICING_REGIONS

_WAYS_OUT = ("NatGatewayId", "TransitGatewayId", "NetworkInterfaceId", "CoreNetworkArn")
_RIVALS = re.compile(r"karpenter|cluster-autoscaler|castai-cluster-controller|ocean-controller")


class Survey:
    def __init__(self, aws: Aws, name: str) -> None:
        self.aws, self.name = aws, name
        self.transport = HttpTransport(lambda: self.plane, lambda: eks.token(aws, name))

    @cached_property
    def cluster(self) -> Json:
        return dict(self.aws.call("eks", "describe_cluster", name=self.name)["cluster"])

    @cached_property
    def plane(self) -> ControlPlane:
        return eks.describe(self.aws, self.name)

    @property
    def is_open_to_lambda(self) -> bool:
        """Whether a function outside any VPC can reach the API server."""
        network = self.cluster["resourcesVpcConfig"]
        return bool(network.get("endpointPublicAccess") and "0.0.0.0/0" in network.get("publicAccessCidrs", ()))

    @cached_property
    def node_roles(self) -> dict[str, str]:
        """The roles whose access entries are for nodes: each one's name, and its entry's type."""
        arns = self.aws.collect("eks", "list_access_entries", "accessEntries", clusterName=self.name)
        found = (self.aws.call("eks", "describe_access_entry", clusterName=self.name, principalArn=arn) for arn in arns)
        entries = (each["accessEntry"] for each in found)
        return {e["principalArn"].rpartition("/")[2]: e["type"] for e in entries if e["type"].startswith("EC2")}

    def in_vpc(self, operation: str, key: str, *filters: Json, vpc: str = "") -> list[Json]:
        """By default, the cluster's."""
        own = {"Name": "vpc-id", "Values": [vpc or self.plane.vpc]}
        return self.aws.collect("ec2", operation, key, Filters=[own, *filters])

    def route_tables(self, subnets: Iterable[str], vpc: str = "") -> dict[str, Json]:
        """By subnet."""
        tables = self.in_vpc("describe_route_tables", "RouteTables", vpc=vpc)
        own = {"main" if link.get("Main") else link.get("SubnetId"): t for t in tables for link in t["Associations"]}
        return {subnet: own.get(subnet) or own["main"] for subnet in subnets}

    def have_nat(self, subnets: Iterable[str], vpc: str = "") -> bool:
        """An internet gateway is no way out for a function, which has no public address."""
        return all(default_route(table).keys() & _WAYS_OUT for table in self.route_tables(subnets, vpc).values())

    def absent_endpoints(self, vpc: str = "") -> list[str]:
        """Of those that the functions and the nodes need."""
        present = {each["ServiceName"] for each in self.in_vpc("describe_vpc_endpoints", "VpcEndpoints", vpc=vpc)}
        needed = (*FUNCTION_ENDPOINTS, *NODE_ENDPOINTS, *["pricing.api"] * (self.aws.region in PRICING_REGIONS))
        return [name for name in dict.fromkeys(needed) if f"com.amazonaws.{self.aws.region}.{name}" not in present]

    def kube(self, method: str, path: str, body: object = None) -> Any:
        return json.loads(self.transport.request(method, path, body))

    def rivals(self) -> list[str]:
        found = ["EKS Auto Mode"] if self.cluster.get("computeConfig", {}).get("enabled") else []
        for each in self.kube("GET", "/apis/apps/v1/deployments")["items"]:
            images = [container["image"] for container in each["spec"]["template"]["spec"]["containers"]]
            if each["spec"]["replicas"] and _RIVALS.search(" ".join([each["metadata"]["name"], *images])):
                found.append(f"Deployment {each['metadata']['namespace']}/{each['metadata']['name']}")
        return found


def default_route(table: Json) -> Json:
    return next((route for route in table["Routes"] if route.get("DestinationCidrBlock") == "0.0.0.0/0"), {})
