"""What `joiner init` can learn from the account. A part that cannot be read is noted, and left at its default."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from joiner.aws.clients import AwsError
from joiner.kube.transport import KubeError
from joiner_cli.survey import Survey, default_route


@dataclass
class Discovered:
    spec: dict[str, Any] = field(default_factory=dict)  # of the Cluster
    subnets: list[str] = field(default_factory=list)  # these two stay empty where the discovery tag finds some
    security_groups: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except (AwsError, KubeError) as error:
            self.notes.append(f"Could not read {what}: {' '.join(str(error).split())[:200]}")


def discover(survey: Survey) -> Discovered:
    """Raises where the cluster itself cannot be described."""
    cluster, aws, found, existing = survey.cluster, survey.aws, Discovered(), dict[str, Any]()
    found.spec = {
        "region": aws.region,
        "account": cluster["arn"].split(":")[4],
        "kubernetesVersion": cluster["version"],
    }
    found.spec |= {"ipFamily": "IPv6"} if survey.plane.ipv6 else {}
    rivals = None
    with found.trying("the cluster's Deployments"):
        rivals = survey.rivals()
    found.spec["mode"] = "active" if rivals == [] else "shadow"
    if rivals != []:
        running = f"{' and '.join(rivals)} is running" if rivals else "another autoscaler may be running"
        found.notes.append(f"The mode is shadow, as {running}. Set it to active once Joiner is the only one.")
    with found.trying("the VPC"):
        _network(survey, found)
    with found.trying("the node roles"):
        existing |= _node_identity(survey)
    with found.trying("the cluster role's permissions boundary"):
        role = aws.call("iam", "get_role", RoleName=cluster["roleArn"].rpartition("/")[2])["Role"]
        if boundary := role.get("PermissionsBoundary"):
            existing["permissionsBoundary"] = boundary["PermissionsBoundaryArn"]
    with found.trying("the default EBS key"):
        if ":key/" in (key := aws.call("ec2", "get_ebs_default_kms_key_id")["KmsKeyId"]):
            existing["ebsKeys"] = [key]
    found.spec |= {"existing": existing} if existing else {}
    return found


def _node_identity(survey: Survey) -> dict[str, Any]:
    """Karpenter's role is taken over. A node group's is not, as EKS deletes its access entry with the group."""
    roles = [name for name, kind in survey.node_roles.items() if kind == "EC2_LINUX" and "karpenter" in name.lower()]
    if not roles:
        return {}
    profiles = survey.aws.collect("iam", "list_instance_profiles_for_role", "InstanceProfiles", RoleName=roles[0])
    # Karpenter deletes the profiles that it made itself.
    lasting = [each["InstanceProfileName"] for each in profiles if not each["Path"].startswith("/karpenter/")]
    lasting = [name for name in lasting if not name.startswith(f"{survey.name}_")]
    return {"nodeRole": roles[0], "accessEntries": roles[:1]} | (
        {"instanceProfiles": {roles[0]: lasting[0]}} if lasting else {}
    )


def _network(survey: Survey, found: Discovered) -> None:
    own, vpc, in_vpc = survey.cluster["resourcesVpcConfig"], survey.plane.vpc, survey.in_vpc
    tagged = {"Name": "tag:karpenter.sh/discovery", "Values": [survey.name]}
    subnets = [each for each in in_vpc("describe_subnets", "Subnets") if each["SubnetId"] in own["subnetIds"]]
    tables = survey.route_tables(each["SubnetId"] for each in subnets)
    private = [s for s in subnets if not default_route(tables[s["SubnetId"]]).get("GatewayId", "").startswith("igw-")]
    if not in_vpc("describe_subnets", "Subnets", tagged):
        found.subnets = [each["SubnetId"] for each in private or subnets]
    if not in_vpc("describe_security_groups", "SecurityGroups", tagged):
        found.security_groups = [own["clusterSecurityGroupId"]]
    if survey.is_open_to_lambda:
        return
    chosen = list({each["AvailabilityZone"]: each for each in private or subnets}.values())
    network = {
        "vpc": vpc,
        "subnets": [each["SubnetId"] for each in chosen],
        "clusterSecurityGroup": own["clusterSecurityGroupId"],
    }
    found.spec["network"] = network
    if not survey.have_nat(network["subnets"]):
        ranges = in_vpc("describe_vpcs", "Vpcs")[0]["CidrBlockAssociationSet"]
        network |= {
            "endpoints": survey.absent_endpoints(),
            "routeTables": sorted({tables[each["SubnetId"]]["RouteTableId"] for each in chosen}),
            "cidrs": [each["CidrBlock"] for each in ranges],
        }
        found.notes.append("These subnets have no NAT, so the stack adds the endpoints listed. Most are billed hourly.")
