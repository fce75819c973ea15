"""Putting the functions in a VPC, for a cluster whose API endpoint is private."""

from typing import Any
from urllib.parse import urlsplit

from aws_cdk import Aws, Stack, aws_ec2, aws_iam
from constructs import Construct

from joiner.model.config.deployment import NODE_ENDPOINTS, Network, Otlp
from joiner_cdk.identity import RETAIN

_GATEWAY_SERVICES = ("s3", "dynamodb")  # every other service gets an interface endpoint
_HTTPS = {"ip_protocol": "tcp", "from_port": 443, "to_port": 443}
_INTERFACE_ACTIONS = (
    "CreateNetworkInterface",
    "DescribeNetworkInterfaces",
    "DescribeSubnets",
    "DeleteNetworkInterface",
)


class PrivateNetwork(Construct):
    """Attaches the functions to the given subnets, and creates the security groups and VPC endpoints they need."""

    def __init__(
        self, scope: Construct, id: str, network: Network, otlp: Otlp | None, functions: dict[str, Any]
    ) -> None:
        super().__init__(scope, id)
        groups = list(network.security_groups) or [self._create_function_group(network, otlp)]
        self._create_endpoints(network)
        actions = [*_INTERFACE_ACTIONS, "AssignPrivateIpAddresses", "UnassignPrivateIpAddresses"]
        for function in functions.values():
            function.node.default_child.vpc_config = {"subnetIds": list(network.subnets), "securityGroupIds": groups}
            # Lambda creates the network interfaces with the function's role. The condition withholds these actions
            # from the function's code, whose calls carry a source function ARN.
            function.add_to_role_policy(
                aws_iam.PolicyStatement(
                    actions=[f"ec2:{action}" for action in actions],
                    resources=["*"],
                    conditions={"Null": {"lambda:SourceFunctionArn": "true"}},
                )
            )

    def _create_function_group(self, network: Network, otlp: Otlp | None) -> str:
        """Creates the functions' security group, lets the group reach the API server, and returns the group's id."""
        ports = {443}
        if otlp:
            url = urlsplit(otlp.endpoint)
            ports.add(url.port or (443 if url.scheme == "https" else 80))
        rule = aws_ec2.CfnSecurityGroup.EgressProperty
        egress = [rule(cidr_ip="0.0.0.0/0", ip_protocol="tcp", from_port=port, to_port=port) for port in sorted(ports)]
        group = aws_ec2.CfnSecurityGroup(
            self,
            "Functions",
            group_description="The functions of Joiner",
            vpc_id=network.vpc,
            security_group_egress=egress,
        )
        aws_ec2.CfnSecurityGroupIngress(
            self,
            "ToApiServer",
            description="Joiner calls the API server",
            group_id=network.cluster_security_group,
            source_security_group_id=group.attr_group_id,
            **_HTTPS,
        )
        return str(group.attr_group_id)

    def _create_endpoints(self, network: Network) -> None:
        """Creates the requested VPC endpoints. Endpoints that nodes use are retained when the stack is deleted."""
        interface_options: dict[str, Any] = {}
        if set(network.endpoints) - set(_GATEWAY_SERVICES):
            # Private DNS sends the whole VPC's calls to an interface endpoint, so the group must allow the whole VPC.
            group = aws_ec2.CfnSecurityGroup(
                self,
                "Endpoints",
                group_description="The VPC endpoints of Joiner",
                vpc_id=network.vpc,
                security_group_ingress=[
                    aws_ec2.CfnSecurityGroup.IngressProperty(cidr_ip=cidr, **_HTTPS) for cidr in network.cidrs
                ],
            )
            if set(network.endpoints) & set(NODE_ENDPOINTS) - set(_GATEWAY_SERVICES):
                group.apply_removal_policy(RETAIN)
            interface_options = {"subnet_ids": list(network.subnets), "security_group_ids": [group.attr_group_id]}
            interface_options |= {"vpc_endpoint_type": "Interface", "private_dns_enabled": True}
        for service in network.endpoints:
            endpoint = aws_ec2.CfnVPCEndpoint(
                self,
                service.replace(".", "-").title(),
                vpc_id=network.vpc,
                service_name=self._service_name(service),
                **(
                    {"route_table_ids": list(network.route_tables)}
                    if service in _GATEWAY_SERVICES
                    else interface_options
                ),
            )
            if service in NODE_ENDPOINTS:
                endpoint.apply_removal_policy(RETAIN)

    def _service_name(self, service: str) -> str:
        """Returns the full name of an endpoint service. In China, some interface endpoints have another prefix."""
        if Stack.of(self).region.startswith("cn-") and service not in _GATEWAY_SERVICES:
            return str(aws_ec2.InterfaceVpcEndpointAwsService(service).name)
        return f"com.amazonaws.{Aws.REGION}.{service}"
