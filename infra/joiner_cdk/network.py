"""Putting the functions in a VPC, for a cluster whose API endpoint is private."""

from typing import Any

from aws_cdk import Aws, aws_ec2, aws_iam
from constructs import Construct

from joiner.model.config.deployment import NODE_ENDPOINTS, Network
from joiner_cdk.identity import KEEP

_GATEWAYS = ("s3", "dynamodb")
_HTTPS = {"ip_protocol": "tcp", "from_port": 443, "to_port": 443}
_INTERFACE_ACTIONS = (
    "CreateNetworkInterface",
    "DescribeNetworkInterfaces",
    "DescribeSubnets",
    "DeleteNetworkInterface",
)


class PrivateNetwork(Construct):
    def __init__(self, scope: Construct, id: str, network: Network, functions: dict[str, Any]) -> None:
        super().__init__(scope, id)
        groups = list(network.security_groups) or [self._own_group(network)]
        self._endpoints(network)
        actions = [*_INTERFACE_ACTIONS, "AssignPrivateIpAddresses", "UnassignPrivateIpAddresses"]
        for function in functions.values():
            function.node.default_child.vpc_config = {"subnetIds": list(network.subnets), "securityGroupIds": groups}
            # Lambda makes the interfaces with the function's role. The function's own code may not.
            function.add_to_role_policy(
                aws_iam.PolicyStatement(
                    actions=[f"ec2:{action}" for action in actions],
                    resources=["*"],
                    conditions={"Null": {"lambda:SourceFunctionArn": "true"}},
                )
            )

    def _own_group(self, network: Network) -> str:
        group = aws_ec2.CfnSecurityGroup(
            self,
            "Functions",
            group_description="The functions of Joiner",
            vpc_id=network.vpc,
            security_group_egress=[aws_ec2.CfnSecurityGroup.EgressProperty(cidr_ip="0.0.0.0/0", **_HTTPS)],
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

    def _endpoints(self, network: Network) -> None:
        interface: dict[str, Any] = {}
        if set(network.endpoints) - set(_GATEWAYS):
            # Private DNS sends the whole VPC to an endpoint, so it has to admit the whole VPC.
            group = aws_ec2.CfnSecurityGroup(
                self,
                "Endpoints",
                group_description="The VPC endpoints of Joiner",
                vpc_id=network.vpc,
                security_group_ingress=[
                    aws_ec2.CfnSecurityGroup.IngressProperty(cidr_ip=cidr, **_HTTPS) for cidr in network.cidrs
                ],
            )
            if set(network.endpoints) & set(NODE_ENDPOINTS) - set(_GATEWAYS):
                group.apply_removal_policy(KEEP)
            interface = {"subnet_ids": list(network.subnets), "security_group_ids": [group.attr_group_id]}
            interface |= {"vpc_endpoint_type": "Interface", "private_dns_enabled": True}
        for service in network.endpoints:
            endpoint = aws_ec2.CfnVPCEndpoint(
                self,
                service.replace(".", "-").title(),
                vpc_id=network.vpc,
                service_name=f"com.amazonaws.{Aws.REGION}.{service}",
                **({"route_table_ids": list(network.route_tables)} if service in _GATEWAYS else interface),
            )
            if service in NODE_ENDPOINTS:
                endpoint.apply_removal_policy(KEEP)
