"""The checks of `joiner doctor` on the AWS account: what `existing` and `network` name, and Lambda's quota."""

from collections.abc import Iterator
from typing import NamedTuple

from joiner.aws.clients import AwsError, Json
from joiner.model.config.cluster import Cluster
from joiner.model.config.deployment import FUNCTION_ENDPOINTS, NODE_ENDPOINTS, Deployment, Network
from joiner_cli.eks_cluster import EksCluster

OK = "ok"
WARNING = "warning"
FAILED = "failed"

# With this much Lambda concurrency or less, a wave of spot warnings can leave none for provision. It is also the
# least that Lambda keeps unreserved.
_SCARCE_CONCURRENCY = 100
_DEFAULT_CONCURRENCY = 1000
_CONCURRENCY_QUOTA_CODE = "L-B99A9384"


class Finding(NamedTuple):
    """One result of a check. The field names are keys in the JSON that `joiner doctor` prints."""

    status: str  # OK, WARNING or FAILED
    finding: str
    fix: str = ""


def check_existing(eks: EksCluster, cluster: Cluster, deployed: Deployment | None) -> Iterator[Finding]:
    """Yields the problems with the account id, the IAM roles and the instance profiles that the Cluster names.

    `deployed` has the settings of the stack as it is now, and is None before the first deploy.
    """
    deployment = cluster.deployment
    if cluster.account not in (None, eks.account):
        finding = f"the Cluster names the account {cluster.account}, and these credentials are for {eks.account}"
        yield Finding(FAILED, finding, "correct spec.account, or use that account's credentials")
    function_roles = (arn.rpartition("/")[2] for arn in deployment.function_roles.values())
    for name in sorted({deployment.node_role, *deployment.instance_profiles, *function_roles} - {""}):
        role = get_from_iam(eks, "get_role", RoleName=name).get("Role")
        if role is None:
            yield Finding(FAILED, f"the role {name} does not exist", "correct spec.existing")
        elif _creates_access_entry(deployment, name) and not (deployed and _creates_access_entry(deployed, name)):
            yield from _check_new_access_entry(eks, name, role)
    for role_name, name in deployment.instance_profiles.items():
        profile = get_from_iam(eks, "get_instance_profile", InstanceProfileName=name).get("InstanceProfile", {})
        if role_name not in [member["RoleName"] for member in profile.get("Roles", ())]:
            yield Finding(FAILED, f"no instance profile {name} holds the role {role_name}", "correct spec.existing")


def check_network(eks: EksCluster, network: Network, region: str | None) -> Iterator[Finding]:
    """Yields the problems with the VPC, subnets and security groups of the functions. `region` is the Cluster's."""
    vpc = network.vpc
    if vpc != eks.control_plane.vpc:
        finding = f"network.vpc is {vpc}, and the cluster is in {eks.control_plane.vpc}"
        yield Finding(WARNING, finding, "correct it, unless the two are connected")
    if network.endpoints and eks.aws.region.startswith("cn-") and region is None:
        finding = "endpoints have other names in China, and the Cluster does not say that it is there"
        yield Finding(WARNING, finding, f"set spec.region to {eks.aws.region}")
    subnets = {subnet["SubnetId"] for subnet in eks.in_vpc("describe_subnets", "Subnets", vpc=vpc)}
    groups = {group["GroupId"] for group in eks.in_vpc("describe_security_groups", "SecurityGroups", vpc=vpc)}
    named_groups = network.security_groups or [network.cluster_security_group]
    if missing := sorted({*network.subnets, *named_groups} - subnets - groups):
        yield Finding(FAILED, f"{vpc} has no {' or '.join(missing)}", "correct spec.network")
    elif not eks.all_have_nat(network.subnets, vpc):
        yield from _check_vpc_endpoints(eks, network)


def check_lambda_concurrency(eks: EksCluster) -> Iterator[Finding]:
    """Yields a warning if the account lets too few functions run at once, as a new account does."""
    limits = eks.aws.call("lambda", "get_account_settings")["AccountLimit"]
    unreserved = limits["UnreservedConcurrentExecutions"]
    if unreserved <= _SCARCE_CONCURRENCY:
        reserved = limits["ConcurrentExecutions"] - unreserved
        finding = f"only {unreserved} functions can run at once, and each spot warning holds one for two minutes"
        fix = "aws service-quotas request-service-quota-increase --service-code lambda"
        fix += f" --quota-code {_CONCURRENCY_QUOTA_CODE} --desired-value {reserved + _DEFAULT_CONCURRENCY}"
        yield Finding(WARNING, finding, fix)


def _creates_access_entry(deployment: Deployment, role: str) -> bool:
    """Whether a stack with these settings holds the nodes' access entry for an existing role."""
    return role == deployment.node_role and role not in deployment.access_entries


def _check_new_access_entry(eks: EksCluster, name: str, role: Json) -> Iterator[Finding]:
    """Yields what would stop the next deploy from creating an access entry for the node role."""
    if name in eks.node_roles:
        yield Finding(FAILED, f"{name} has an access entry already", "list it in existing.accessEntries")
    elif role["Path"] != "/":
        fix = f"aws eks create-access-entry --cluster-name {eks.name} --type EC2_LINUX"
        fix += f" --principal-arn {role['Arn']}; then list it in existing.accessEntries"
        yield Finding(FAILED, f"{name} has a path, so the stack cannot make its access entry", fix)


def _check_vpc_endpoints(eks: EksCluster, network: Network) -> Iterator[Finding]:
    """Yields the VPC endpoints that subnets without NAT need, and that neither the VPC nor the stack provides."""
    absent = eks.missing_endpoints(network.vpc)
    for callers, status, needed in (
        ("functions", FAILED, FUNCTION_ENDPOINTS),
        ("nodes there", WARNING, NODE_ENDPOINTS),
    ):
        if unreachable := [name for name in needed if name in absent and name not in network.endpoints]:
            finding = f"the subnets have no NAT, and the {callers} cannot reach {', '.join(unreachable)}"
            yield Finding(status, finding, "add those to network.endpoints")


def get_from_iam(eks: EksCluster, operation: str, **parameters: str) -> Json:
    """Returns IAM's response, or an empty dict if the entity does not exist."""
    try:
        return eks.aws.call("iam", operation, **parameters)
    except AwsError as error:
        if error.code != "NoSuchEntity":
            raise
        return {}
