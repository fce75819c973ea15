"""Reads the account to work out the settings that `joiner init` writes.

A setting that cannot be read is left at its default, with a note.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from joiner.aws.clients import AwsError, Json
from joiner.kube import addons
from joiner.kube.transport import KubeError
from joiner.model.config.cluster import Cluster
from joiner_cli.eks_cluster import EksCluster, default_route


@dataclass
class Discovered:
    """The settings for a new cluster folder."""

    spec: dict[str, Any] = field(default_factory=dict)  # the Cluster's spec
    # Ids for the node class's selectors. Each list stays empty if the karpenter.sh/discovery tag selects something.
    subnets: list[str] = field(default_factory=list)
    security_groups: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # printed, and written as comments in cluster.yaml

    @contextlib.contextmanager
    def noting_errors(self, subject: str) -> Iterator[None]:
        """Turns an AWS or Kubernetes error in the block into a note that `subject` could not be read."""
        try:
            yield
        except (AwsError, KubeError) as error:
            one_line = " ".join(str(error).split())
            self.notes.append(f"Could not read {subject}: {one_line[:200]}")


def discover(eks: EksCluster) -> Discovered:
    """Returns the settings that suit the cluster. Raises AwsError if the cluster itself cannot be described."""
    cluster = eks.description
    aws = eks.aws
    discovered = Discovered({"region": aws.region, "account": eks.account, "kubernetesVersion": cluster["version"]})
    if eks.control_plane.ipv6:
        discovered.spec["ipFamily"] = "IPv6"
    _discover_mode(eks, discovered)
    with discovered.noting_errors("the settings of the CNI and of Karpenter"):
        for setting in addons.disagreements(Cluster(eks.name, ipv6=eks.control_plane.ipv6), eks.addons()):
            discovered.spec[setting.field] = setting.value
            discovered.notes.append(f"It has {setting}, as {setting.cause}.")
    with discovered.noting_errors("the VPC"):
        _discover_network(eks, discovered)

    existing: dict[str, Any] = {}
    with discovered.noting_errors("the node roles"):
        existing |= _karpenter_node_role(eks)
    with discovered.noting_errors("the cluster role's permissions boundary"):
        role = aws.call("iam", "get_role", RoleName=cluster["roleArn"].rpartition("/")[2])["Role"]
        if boundary := role.get("PermissionsBoundary"):
            existing["permissionsBoundary"] = boundary["PermissionsBoundaryArn"]
    with discovered.noting_errors("the default EBS key"):
        key = aws.call("ec2", "get_ebs_default_kms_key_id")["KmsKeyId"]
        if ":key/" in key:  # a key's ARN, and not the alias of the key that AWS manages
            existing["ebsKeys"] = [key]
    if existing:
        discovered.spec["existing"] = existing
    return discovered


def _discover_mode(eks: EksCluster, discovered: Discovered) -> None:
    """Sets the mode to active only if it is certain that no other autoscaler is running, and otherwise to shadow."""
    autoscalers = None  # unknown
    with discovered.noting_errors("the cluster's Deployments"):
        autoscalers = [autoscaler.description for autoscaler in eks.other_autoscalers()]
    if autoscalers == []:
        discovered.spec["mode"] = "active"
        return
    discovered.spec["mode"] = "shadow"
    reason = f"{' and '.join(autoscalers)} is running" if autoscalers else "another autoscaler may be running"
    discovered.notes.append(f"The mode is shadow, as {reason}. Set it to active once Joiner is the only one.")


def _karpenter_node_role(eks: EksCluster) -> dict[str, Any]:
    """Returns the `existing` settings that reuse Karpenter's node role, or an empty dict if there is no such role.

    A node group's role is not reused, because EKS deletes its access entry along with the group.
    """
    linux_roles = (name for name, entry_type in eks.node_roles.items() if entry_type == "EC2_LINUX")
    role = next((name for name in linux_roles if "karpenter" in name.lower()), None)
    if role is None:
        return {}
    settings: dict[str, Any] = {"nodeRole": role, "accessEntries": [role]}
    for profile in eks.aws.collect("iam", "list_instance_profiles_for_role", "InstanceProfiles", RoleName=role):
        name = profile["InstanceProfileName"]
        made_by_karpenter = profile["Path"].startswith("/karpenter/") or name.startswith(f"{eks.name}_")
        if not made_by_karpenter:  # Karpenter deletes the profiles that it made
            settings["instanceProfiles"] = {role: name}
            break
    return settings


def _discover_network(eks: EksCluster, discovered: Discovered) -> None:
    """Chooses the nodes' subnets and security group, and a network for the functions if they need to be in the VPC."""
    vpc_config = eks.description["resourcesVpcConfig"]
    vpc_subnets = eks.in_vpc("describe_subnets", "Subnets")
    cluster_subnets = [subnet for subnet in vpc_subnets if subnet["SubnetId"] in vpc_config["subnetIds"]]
    tables = eks.route_tables(subnet["SubnetId"] for subnet in cluster_subnets)
    private_subnets = [subnet for subnet in cluster_subnets if not _is_public(tables[subnet["SubnetId"]])]
    subnets = private_subnets or cluster_subnets

    discovery_tag = {"Name": "tag:karpenter.sh/discovery", "Values": [eks.name]}
    if not eks.in_vpc("describe_subnets", "Subnets", discovery_tag):
        discovered.subnets = [subnet["SubnetId"] for subnet in subnets]
    if not eks.in_vpc("describe_security_groups", "SecurityGroups", discovery_tag):
        discovered.security_groups = [vpc_config["clusterSecurityGroupId"]]
    if eks.is_open_to_lambda:
        return

    one_per_zone = list({subnet["AvailabilityZone"]: subnet["SubnetId"] for subnet in subnets}.values())
    network = {
        "vpc": eks.control_plane.vpc,
        "subnets": one_per_zone,
        "clusterSecurityGroup": vpc_config["clusterSecurityGroupId"],
    }
    discovered.spec["network"] = network
    if not eks.all_have_nat(one_per_zone):
        cidr_blocks = eks.in_vpc("describe_vpcs", "Vpcs")[0]["CidrBlockAssociationSet"]
        network |= {
            "endpoints": eks.missing_endpoints(),
            "routeTables": sorted({tables[subnet_id]["RouteTableId"] for subnet_id in one_per_zone}),
            "cidrs": [block["CidrBlock"] for block in cidr_blocks],
        }
        note = "These subnets have no NAT, so the stack adds the endpoints listed. Most are billed hourly."
        discovered.notes.append(note)


def _is_public(route_table: Json) -> bool:
    """Whether the table's default route goes to an internet gateway."""
    return bool(default_route(route_table).get("GatewayId", "").startswith("igw-"))
