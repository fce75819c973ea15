"""Building, creating, listing and deleting EC2 launch templates.

A template's name is a hash of its content. So a template is never edited, and every launch that needs the same content
reuses the same template.
"""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence

from joiner.aws import tags
from joiner.aws.clients import Aws, AwsError, Json
from joiner.aws.fleet import INTERRUPTIBLE
from joiner.model import allocatable
from joiner.model.config.cluster import Cluster
from joiner.model.config.node_class import CAPACITY_BLOCK, STACK_ROLE, Interface, NodeClass, Reservation
from joiner.model.ec2.catalog import SPOT, Offering
from joiner.model.k8s import labels
from joiner.model.node_template import NodeTemplate

NOT_FOUND = "InvalidLaunchTemplateName.NotFoundException"

_DEFAULT_INTERFACES = (Interface(card=0, device=0, kind="interface"),)


def launch_template_data(
    node_template: NodeTemplate,
    chosen_labels: Mapping[str, str],
    user_data: bytes,
    profile: str,
    offering: Offering,
    efa_cards: Sequence[int],
) -> Json:
    """Returns the LaunchTemplateData for a node. The instance type, image and subnet are left to the fleet's overrides.

    `chosen_labels` are the labels that the plan chose for the node. `efa_cards` are the network cards that must have
    an EFA for the node's pods.
    """
    node_class = node_template.node_class
    tagged_resources = ["network-interface"]
    if offering.capacity_type == SPOT:
        # Tagging a spot request that does not exist would fail an on-demand launch.
        tagged_resources.append("spot-instances-request")
    template = {
        "IamInstanceProfile": {"Name": profile},
        "UserData": base64.b64encode(user_data).decode(),
        "BlockDeviceMappings": [
            {"DeviceName": device.name, "Ebs": device.ebs} for device in allocatable.block_devices(node_class)
        ],
        # EC2 refuses to serve tags through the metadata service when a key has a slash in it.
        "MetadataOptions": node_class.metadata_options | {"InstanceMetadataTags": "disabled"},
        "Monitoring": {"Enabled": node_class.detailed_monitoring},
        "NetworkInterfaces": _network_interfaces(node_template, efa_cards),
        "Placement": _placement(node_template, chosen_labels),
        "CpuOptions": node_class.cpu_options,
        "TagSpecifications": tags.specifications(pool_tags(node_template), *tagged_resources),
        **_reservation_options(node_template.reservation(offering)),
    }
    return {field: value for field, value in template.items() if value}


def pool_tags(node_template: NodeTemplate) -> dict[str, str]:
    """Returns the tags for the EC2 resources of the node template's pool."""
    return tags.for_pool(
        node_template.cluster.name,
        node_template.pool.name,
        node_template.node_class.name,
        node_template.node_class.tags,
    )


def instance_profile(prefix: str, node_class: NodeClass, cluster: Cluster) -> str:
    """Returns the name of the instance profile for the node class's nodes.

    This is the profile that the node class names, or else the existing profile that the Cluster document names for the
    role, or else a profile that the stack creates with this `prefix`.
    """
    if node_class.instance_profile:
        return node_class.instance_profile
    role = role_of(node_class, cluster)
    if existing_profile := cluster.deployment.instance_profiles.get(role):
        return existing_profile
    # The stack creates separate roles for Linux and Windows, and each role needs a profile.
    is_stack_windows_role = role == STACK_ROLE and node_class.is_windows
    return f"{prefix}-{_digest([role, is_stack_windows_role])[:16]}"


def role_of(node_class: NodeClass, cluster: Cluster) -> str:
    """Returns the name of the IAM role for the node class's nodes, or STACK_ROLE if the stack creates the role.

    An existing node role in the Cluster document replaces STACK_ROLE for Linux only, because a role can have only one
    access entry, and Windows needs an entry of another type.
    """
    existing_role = cluster.deployment.node_role
    if existing_role and node_class.role == STACK_ROLE and not node_class.is_windows:
        return existing_role
    return node_class.role


def name_of(template: Json) -> str:
    """Returns the name of the launch template with this LaunchTemplateData."""
    return f"joiner/{_digest(template)[:32]}"


def ensure(aws: Aws, name: str, template: Json, template_tags: Mapping[str, str]) -> None:
    """Creates the launch template, unless a template of this name exists."""
    try:
        aws.call(
            "ec2",
            "create_launch_template",
            LaunchTemplateName=name,
            LaunchTemplateData=template,
            TagSpecifications=tags.specifications(template_tags, "launch-template"),
        )
    except AwsError as error:
        if error.code != "InvalidLaunchTemplateName.AlreadyExistsException":
            raise


def owned(aws: Aws, cluster: str) -> dict[str, float]:
    """Returns the creation time of each of the cluster's launch templates, by name."""
    filters = [{"Name": f"tag:{tags.CLUSTER}", "Values": [cluster]}]
    templates = aws.collect("ec2", "describe_launch_templates", "LaunchTemplates", Filters=filters, MaxResults=200)
    return {template["LaunchTemplateName"]: template["CreateTime"].timestamp() for template in templates}


def delete(aws: Aws, name: str) -> None:
    """Deletes the launch template, if it exists."""
    try:
        aws.call("ec2", "delete_launch_template", LaunchTemplateName=name)
    except AwsError as error:
        if error.code != NOT_FOUND:
            raise


def _network_interfaces(node_template: NodeTemplate, efa_cards: Sequence[int]) -> list[Json]:
    node_class = node_template.node_class
    layout = _interface_layout(node_class, efa_cards)
    specifications = []
    for interface in layout:
        specification: Json = {"DeviceIndex": interface.device, "Groups": list(node_template.resolved.security_groups)}
        if layout != _DEFAULT_INTERFACES:
            specification |= {"NetworkCardIndex": interface.card, "InterfaceType": interface.kind}
        if interface.kind != "efa-only":  # an EFA-only interface has no IP addresses
            is_primary = interface.card == 0 and interface.device == 0
            specification |= _address_options(node_class, node_template.cluster.ipv6, is_primary)
        specifications.append(specification)
    return specifications


def _interface_layout(node_class: NodeClass, efa_cards: Sequence[int]) -> tuple[Interface, ...]:
    """Returns the node class's interfaces, or else an EFA on each of `efa_cards` and always a primary interface."""
    if node_class.interfaces:
        return node_class.interfaces
    # Device 0 is the primary interface, so the interfaces on further cards are device 1.
    efas = tuple(Interface(card=card, device=min(card, 1), kind="efa") for card in efa_cards)
    return efas if 0 in efa_cards else (*_DEFAULT_INTERFACES, *efas)


def _address_options(node_class: NodeClass, ipv6: bool, is_primary: bool) -> Json:
    """Returns the address and connection tracking settings of a network interface."""
    options: Json = {}
    if is_primary and node_class.public_address is not None:
        options["AssociatePublicIpAddress"] = node_class.public_address
    if node_class.prefix_count:
        options["Ipv6PrefixCount" if ipv6 else "Ipv4PrefixCount"] = node_class.prefix_count
    if ipv6:
        options["Ipv6AddressCount"] = 1
        if is_primary:
            options["PrimaryIpv6"] = True
    if node_class.connection_tracking:
        options["ConnectionTrackingSpecification"] = node_class.connection_tracking
    return options


def _placement(node_template: NodeTemplate, chosen_labels: Mapping[str, str]) -> Json:
    placement: Json = {}
    if chosen_labels.get(labels.TENANCY) == "dedicated":
        placement["Tenancy"] = "dedicated"
    if node_template.resolved.placement_group:
        placement["GroupId"] = node_template.resolved.placement_group.id
    if labels.PLACEMENT_PARTITION in chosen_labels:
        placement["PartitionNumber"] = int(chosen_labels[labels.PLACEMENT_PARTITION])
    return placement


def _reservation_options(reservation: Reservation | None) -> Json:
    """Returns the template fields that launch an instance into the capacity reservation, or else into none."""
    if reservation is None:
        # By default EC2 would use any open reservation that matches, which another team may be counting on.
        return {"CapacityReservationSpecification": {"CapacityReservationPreference": "none"}}
    options: Json = {
        "CapacityReservationSpecification": {
            # If the reservation is full, the launch must fail rather than fall back to on-demand capacity.
            "CapacityReservationPreference": "capacity-reservations-only",
            "CapacityReservationTarget": {"CapacityReservationId": reservation.id},
        }
    }
    if reservation.kind == CAPACITY_BLOCK:
        options["InstanceMarketOptions"] = {"MarketType": CAPACITY_BLOCK}
    elif reservation.interruptible:
        options["InstanceMarketOptions"] = {"MarketType": INTERRUPTIBLE}
    return options


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
