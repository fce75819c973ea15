"""The checks of `joiner doctor` that hold what the Cluster document names against the account."""

from collections.abc import Iterator
from typing import NamedTuple

from joiner.aws.clients import AwsError, Json
from joiner.model.config.cluster import Cluster
from joiner.model.config.deployment import FUNCTION_ENDPOINTS, NODE_ENDPOINTS, Network
from joiner_cli.survey import Survey

OK, WARNING, FAILED = "ok", "warning", "failed"


class Finding(NamedTuple):
    status: str
    finding: str
    fix: str = ""


def existing(survey: Survey, cluster: Cluster, is_deployed: bool) -> Iterator[Finding]:
    deployment, account = cluster.deployment, survey.cluster["arn"].split(":")[4]
    if cluster.account not in (None, account):
        finding = f"the Cluster names the account {cluster.account}, and these credentials are for {account}"
        yield Finding(FAILED, finding, "correct spec.account, or use that account's credentials")
    functions = (arn.rpartition("/")[2] for arn in deployment.function_roles.values())
    for name in sorted({deployment.node_role, *deployment.instance_profiles, *functions} - {""}):
        if (role := _from_iam(survey, "get_role", RoleName=name).get("Role")) is None:
            yield Finding(FAILED, f"the role {name} does not exist", "correct spec.existing")
        elif name == deployment.node_role and name not in deployment.access_entries and not is_deployed:
            if name in survey.node_roles:
                yield Finding(FAILED, f"{name} has an access entry already", "list it in existing.accessEntries")
            elif role["Path"] != "/":
                fix = f"aws eks create-access-entry --cluster-name {survey.name} --type EC2_LINUX"
                fix += f" --principal-arn {role['Arn']}; then list it in existing.accessEntries"
                yield Finding(FAILED, f"{name} has a path, so the stack cannot make its access entry", fix)
    for role_name, name in deployment.instance_profiles.items():
        profile = _from_iam(survey, "get_instance_profile", InstanceProfileName=name).get("InstanceProfile", {})
        if role_name not in [each["RoleName"] for each in profile.get("Roles", ())]:
            yield Finding(FAILED, f"no instance profile {name} holds the role {role_name}", "correct spec.existing")


def network(survey: Survey, own: Network) -> Iterator[Finding]:
    if own.vpc != survey.plane.vpc:
        finding = f"network.vpc is {own.vpc}, and the cluster is in {survey.plane.vpc}"
        yield Finding(WARNING, finding, "correct it, unless the two are connected")
    subnets = {each["SubnetId"] for each in survey.in_vpc("describe_subnets", "Subnets", vpc=own.vpc)}
    groups = {each["GroupId"] for each in survey.in_vpc("describe_security_groups", "SecurityGroups", vpc=own.vpc)}
    named = {*own.subnets, *own.security_groups, *([] if own.security_groups else [own.cluster_security_group])}
    if missing := sorted(named - subnets - groups):
        yield Finding(FAILED, f"{own.vpc} has no {' or '.join(missing)}", "correct spec.network")
    elif not survey.have_nat(own.subnets, own.vpc):
        absent = survey.absent_endpoints(own.vpc)
        for who, status, needed in (
            ("functions", FAILED, FUNCTION_ENDPOINTS),
            ("nodes there", WARNING, NODE_ENDPOINTS),
        ):
            if lacking := [name for name in needed if name in absent and name not in own.endpoints]:
                finding = f"the subnets have no NAT, and the {who} cannot reach {', '.join(lacking)}"
                yield Finding(status, finding, "add those to network.endpoints")


def _from_iam(survey: Survey, operation: str, **name: str) -> Json:
    try:
        return survey.aws.call("iam", operation, **name)
    except AwsError as error:
        if error.code != "NoSuchEntity":
            raise
        return {}
