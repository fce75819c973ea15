"""Launch templates. Each is named by its content, so it is never edited and any launch that needs it can reuse it."""

import base64
import hashlib
import json
from collections.abc import Mapping

from joiner.aws import tags
from joiner.aws.clients import Aws, AwsError, Json
from joiner.aws.fleet import INTERRUPTIBLE
from joiner.model import allocatable
from joiner.model.config.cluster import Cluster
from joiner.model.config.node_class import CAPACITY_BLOCK, STACK_ROLE, NodeClass, Reservation
from joiner.model.ec2.catalog import SPOT, Offering
from joiner.model.k8s import labels
from joiner.model.node_template import NodeTemplate

NOT_FOUND = "InvalidLaunchTemplateName.NotFoundException"


def data(
    node_template: NodeTemplate,
    chosen: Mapping[str, str],
    user_data: bytes,
    profile: str,
    offering: Offering,
    efas: int,
) -> Json:
    """`efas` is the number of EFA interfaces that the node's pods need it to have."""
    node_class = node_template.node_class
    # Tagging a spot request that does not exist would fail an on-demand launch.
    tagged = (
        ("network-interface", "spot-instances-request") if offering.capacity_type == SPOT else ("network-interface",)
    )
    template = {
        "IamInstanceProfile": {"Name": profile},
        "UserData": base64.b64encode(user_data).decode(),
        "BlockDeviceMappings": [
            {"DeviceName": each.name, "Ebs": each.ebs} for each in allocatable.block_devices(node_class)
        ],
        # EC2 refuses to serve tags through the metadata service when a key has a slash in it.
        "MetadataOptions": node_class.metadata_options | {"InstanceMetadataTags": "disabled"},
        "Monitoring": {"Enabled": node_class.detailed_monitoring},
        "NetworkInterfaces": _interfaces(node_template, efas),
        "Placement": _placement(node_template, chosen),
        "CpuOptions": node_class.cpu_options,
        "TagSpecifications": tags.specifications(pool_tags(node_template), *tagged),
        **_reserved(node_template.reservation(offering)),
    }
    return {field: value for field, value in template.items() if value}


def pool_tags(node_template: NodeTemplate) -> dict[str, str]:
    return tags.for_pool(
        node_template.cluster.name,
        node_template.pool.name,
        node_template.node_class.name,
        node_template.node_class.tags,
    )


def instance_profile(prefix: str, node_class: NodeClass, cluster: Cluster) -> str:
    """The class's own, one that the Cluster names for its role, or one that the stack makes."""
    role = role_of(node_class, cluster)
    if existing := cluster.deployment.instance_profiles.get(role):
        return node_class.instance_profile or existing
    identity = [role, role == STACK_ROLE and node_class.is_windows]
    return node_class.instance_profile or f"{prefix}-{_digest(identity)[:16]}"


def role_of(node_class: NodeClass, cluster: Cluster) -> str:
    """STACK_ROLE where the stack is to make it. An existing one is for Linux, as a role has one access entry."""
    is_named = node_class.role == STACK_ROLE and cluster.deployment.node_role and not node_class.is_windows
    return cluster.deployment.node_role if is_named else node_class.role


def name_of(template: Json) -> str:
    return f"joiner/{_digest(template)[:32]}"


def ensure(aws: Aws, name: str, template: Json, own_tags: Mapping[str, str]) -> None:
    try:
        aws.call(
            "ec2",
            "create_launch_template",
            LaunchTemplateName=name,
            LaunchTemplateData=template,
            TagSpecifications=tags.specifications(own_tags, "launch-template"),
        )
    except AwsError as error:
        if error.code != "InvalidLaunchTemplateName.AlreadyExistsException":
            raise


def owned(aws: Aws, cluster: str) -> dict[str, float]:
    """When each of the cluster's templates was created, by name."""
    filters = [{"Name": f"tag:{tags.CLUSTER}", "Values": [cluster]}]
    found = aws.collect("ec2", "describe_launch_templates", "LaunchTemplates", Filters=filters, MaxResults=200)
    return {each["LaunchTemplateName"]: each["CreateTime"].timestamp() for each in found}


def delete(aws: Aws, name: str) -> None:
    try:
        aws.call("ec2", "delete_launch_template", LaunchTemplateName=name)
    except AwsError as error:
        if error.code != NOT_FOUND:
            raise


def _interfaces(node_template: NodeTemplate, efas: int) -> list[Json]:
    node_class = node_template.node_class
    layout = [(each.card, each.device, each.kind) for each in node_class.interfaces]
    layout = layout or [(card, min(card, 1), "efa") for card in range(efas)] or [(0, 0, "interface")]
    interfaces = []
    for card, device, kind in layout:
        interface: Json = {"DeviceIndex": device, "Groups": list(node_template.resolved.security_groups)}
        if layout != [(0, 0, "interface")]:
            interface |= {"NetworkCardIndex": card, "InterfaceType": kind}
        if kind != "efa-only":  # which has no addresses
            interface |= _addressing(node_class, node_template.cluster.ipv6, primary=(card, device) == (0, 0))
        interfaces.append(interface)
    return interfaces


def _addressing(node_class: NodeClass, ipv6: bool, primary: bool) -> Json:
    options = {
        "AssociatePublicIpAddress": node_class.public_address if primary else None,
        "Ipv6PrefixCount" if ipv6 else "Ipv4PrefixCount": node_class.prefix_count or None,
        "Ipv6AddressCount": 1 if ipv6 else None,
        "PrimaryIpv6": True if ipv6 and primary else None,
        "ConnectionTrackingSpecification": node_class.connection_tracking or None,
    }
    return {field: value for field, value in options.items() if value is not None}


def _placement(node_template: NodeTemplate, chosen: Mapping[str, str]) -> Json:
    placement: Json = {"Tenancy": "dedicated"} if chosen.get(labels.TENANCY) == "dedicated" else {}
    if node_template.resolved.placement_group:
        placement["GroupId"] = node_template.resolved.placement_group.id
    if labels.PLACEMENT_PARTITION in chosen:
        placement["PartitionNumber"] = int(chosen[labels.PLACEMENT_PARTITION])
    return placement


def _reserved(reservation: Reservation | None) -> Json:
    if reservation is None:
        return {}
    market = CAPACITY_BLOCK if reservation.kind == CAPACITY_BLOCK else reservation.interruptible and INTERRUPTIBLE
    return {
        "CapacityReservationSpecification": {
            "CapacityReservationPreference": "capacity-reservations-only",  # so that a full one fails
            "CapacityReservationTarget": {"CapacityReservationId": reservation.id},
        },
        "InstanceMarketOptions": {"MarketType": market} if market else {},
    }


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
