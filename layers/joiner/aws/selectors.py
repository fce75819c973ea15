"""Resolving a node class's selectors against the account."""

from collections.abc import Iterable

from joiner.aws import images, reservations
from joiner.aws.clients import Aws, AwsError, Json
from joiner.aws.filters import filters_for
from joiner.model.config.cluster import ControlPlane
from joiner.model.config.node_class import NodeClass, PlacementGroup, ResolvedClass, Selector, Subnet


def resolve(
    aws: Aws, node_class: NodeClass, control_plane: ControlPlane, now: float, min_image_age: float
) -> ResolvedClass:
    """Raises only where AWS gave no answer. A refusal or an empty match is the class's `problem`."""
    try:
        subnets = _subnets(aws, node_class.subnets, control_plane)
        groups = _in_vpc(
            aws, "describe_security_groups", "SecurityGroups", "group", node_class.security_groups, control_plane
        )
        found, young = images.resolve(aws, node_class, control_plane.version, now, min_image_age)
        placement = _placement_group(aws, node_class.placement_group) if node_class.placement_group else None
        reserved = reservations.resolve(aws, node_class)
    except AwsError as error:
        if not error.refused:
            raise
        return ResolvedClass(problem=str(error))
    if not subnets:
        return ResolvedClass(problem="subnetSelectorTerms match no subnet in the cluster's VPC")
    if not groups:
        return ResolvedClass(problem="securityGroupSelectorTerms match no security group in the cluster's VPC")
    if not found:
        return ResolvedClass(problem=images.why_none(node_class, control_plane.version))
    if node_class.placement_group and not placement:
        return ResolvedClass(problem="placementGroupSelector matches no placement group")
    return ResolvedClass(
        subnets=tuple(sorted(set(subnets), key=lambda subnet: subnet.id)),
        security_groups=tuple(sorted({group["GroupId"] for group in groups})),
        images=found,
        placement_group=placement,
        reservations=reserved,
        read_at=now,
        young_images=young,
    )


def _subnets(aws: Aws, selectors: Iterable[Selector], control_plane: ControlPlane) -> list[Subnet]:
    return [
        Subnet(each["SubnetId"], each["AvailabilityZone"], each["AvailabilityZoneId"], each["AvailableIpAddressCount"])
        for each in _in_vpc(aws, "describe_subnets", "Subnets", "subnet", selectors, control_plane)
    ]


def _in_vpc(
    aws: Aws, operation: str, key: str, noun: str, selectors: Iterable[Selector], control_plane: ControlPlane
) -> list[Json]:
    # Another VPC's resources can bear the same tags, and one of them would fail the whole launch.
    vpc = {"Name": "vpc-id", "Values": [control_plane.vpc]}
    queries = ([*filters_for(selector, f"{noun}-id", f"{noun}-name"), vpc] for selector in selectors)
    return [
        item for filters in queries for item in aws.collect("ec2", operation, key, Filters=filters, MaxResults=1000)
    ]


def _placement_group(aws: Aws, selector: Selector) -> PlacementGroup | None:
    query = {"GroupIds": [selector.id]} if selector.id else {"GroupNames": [selector.name]}
    groups = aws.call("ec2", "describe_placement_groups", **query)["PlacementGroups"]
    usable = (each for each in groups if each["State"] == "available")
    return next(
        (PlacementGroup(each["GroupId"], each["Strategy"], each.get("PartitionCount", 0)) for each in usable), None
    )
