"""The check of `joiner doctor` for resources that the next deploy would create, and that exist already.

The stack retains what running nodes depend on, even when a change drops it. CloudFormation then cannot create it again
when that change is reverted.
"""

from collections.abc import Iterator

from joiner.aws import templates
from joiner.aws.clients import Json
from joiner.model.config.cluster import Config
from joiner.model.config.deployment import Network
from joiner.model.config.node_class import STACK_ROLE
from joiner_cli.account_checks import FAILED, Finding, get_from_iam
from joiner_cli.deployed import Deployed
from joiner_cli.eks_cluster import EksCluster


def check(eks: EksCluster, config: Config, joiner: Deployed | None) -> Iterator[Finding]:
    """Yields the instance profiles and VPC endpoints that would fail a deploy of `config`."""
    deployed_network = None
    if joiner:  # a new stack has new names for its instance profiles
        deployed = joiner.file_config
        deployed_network = deployed.cluster.deployment.network
        yield from _check_profiles(eks, joiner.settings.profile_prefix, config, deployed)
    if network := config.cluster.deployment.network:
        yield from _check_endpoints(eks, network, deployed_network)


def _check_profiles(eks: EksCluster, prefix: str, config: Config, deployed: Config) -> Iterator[Finding]:
    roles = _created_profiles(prefix, config)
    for name in sorted(roles.keys() - _created_profiles(prefix, deployed).keys()):
        if profile := get_from_iam(eks, "get_instance_profile", InstanceProfileName=name).get("InstanceProfile"):
            finding = f"the instance profile {name}, for the role {roles[name]}, is left from an earlier deploy"
            yield Finding(FAILED, finding, _profile_fix(profile, roles[name]))


def _created_profiles(prefix: str, config: Config) -> dict[str, str]:
    """Returns the role of each instance profile that the stack creates for `config`, by the profile's name."""
    cluster = config.cluster
    roles = {}
    for node_class in config.identity_classes:
        role = templates.role_of(node_class, cluster)
        if not node_class.instance_profile and role not in cluster.deployment.instance_profiles:
            roles[templates.instance_profile(prefix, node_class, cluster)] = role
    return roles


def _profile_fix(profile: Json, role: str) -> str:
    """Returns how to use a leftover profile again or, as the stack's own role is a new one each time, to delete it."""
    name = profile["InstanceProfileName"]
    held_roles = [held["RoleName"] for held in profile["Roles"]]
    if role != STACK_ROLE and role in held_roles:
        return f"add {{{role}: {name}}} to existing.instanceProfiles"
    option = f"--instance-profile-name {name}"
    commands = [f"aws iam remove-role-from-instance-profile {option} --role-name {held}" for held in held_roles]
    commands.append(f"aws iam delete-instance-profile {option}")
    return f"once no instance uses it: {'; '.join(commands)}"


def _check_endpoints(eks: EksCluster, network: Network, deployed: Network | None) -> Iterator[Finding]:
    owned = deployed.endpoints if deployed and deployed.vpc == network.vpc else ()
    new_services = [service for service in network.endpoints if service not in owned]
    if not new_services:
        return
    for endpoint in eks.in_vpc("describe_vpc_endpoints", "VpcEndpoints", vpc=network.vpc):
        service = endpoint["ServiceName"].partition(f"com.amazonaws.{eks.aws.region}.")[2]
        if service in new_services and _conflicts(endpoint, network):
            finding = f"{network.vpc} has an endpoint for {service} already, {endpoint['VpcEndpointId']}"
            yield Finding(FAILED, finding, f"take {service} out of network.endpoints")


def _conflicts(endpoint: Json, network: Network) -> bool:
    """Whether an endpoint holds the private DNS name, or a route, that the stack's endpoint for its service needs."""
    if endpoint["State"].lower() == "deleted":
        return False
    if endpoint["VpcEndpointType"] == "Gateway":
        return not set(endpoint["RouteTableIds"]).isdisjoint(network.route_tables)
    is_gateway_service = endpoint["ServiceName"].rpartition(".")[2] in ("s3", "dynamodb")
    return bool(endpoint.get("PrivateDnsEnabled")) and not is_gateway_service
