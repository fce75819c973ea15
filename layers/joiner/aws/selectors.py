"""Resolving a node class's selector terms to the subnets, security groups and other resources in the account."""

from collections.abc import Iterable

from joiner.aws import images, reservations
from joiner.aws.clients import Aws, AwsError, Json
from joiner.aws.filters import filters_for
from joiner.model.config.cluster import ControlPlane
from joiner.model.config.node_class import NodeClass, PlacementGroup, ResolvedClass, Selector, Subnet


def resolve(
    aws: Aws, node_class: NodeClass, control_plane: ControlPlane, now: float, min_image_age: float
) -> ResolvedClass:
    """Returns the subnets, security groups, images, placement group and reservations that the node class selects.

    If AWS refuses a call, or a required selector matches nothing, the result has only a `problem`. AwsError is raised
    only if AWS gave no final answer.
    """
    try:
        subnets = _subnets(aws, node_class.subnets, control_plane.vpc)
        security_groups = _security_group_ids(aws, node_class.security_groups, control_plane.vpc)
        resolved_images = images.resolve(aws, node_class, control_plane.version, now, min_image_age)
        placement_group = _placement_group(aws, node_class.placement_group) if node_class.placement_group else None
        capacity_reservations = reservations.resolve(aws, node_class)
    except AwsError as error:
        if not error.refused:
            raise
        return ResolvedClass(problem=str(error))
    if not subnets:
        return ResolvedClass(problem="subnetSelectorTerms match no subnet in the cluster's VPC")
    if not security_groups:
        return ResolvedClass(problem="securityGroupSelectorTerms match no security group in the cluster's VPC")
    if not resolved_images.chosen:
        return ResolvedClass(problem=images.no_image_message(node_class, control_plane.version))
    if node_class.placement_group and not placement_group:
        return ResolvedClass(problem="placementGroupSelector matches no placement group")
    return ResolvedClass(
        subnets=subnets,
        security_groups=security_groups,
        images=resolved_images.chosen,
        placement_group=placement_group,
        reservations=capacity_reservations,
        read_at=now,
        young_images=resolved_images.too_young,
    )


def _subnets(aws: Aws, selectors: Iterable[Selector], vpc: str) -> tuple[Subnet, ...]:
    subnets = {
        Subnet(
            id=description["SubnetId"],
            zone=description["AvailabilityZone"],
            zone_id=description["AvailabilityZoneId"],
            free_addresses=description["AvailableIpAddressCount"],
        )
        for description in _describe_in_vpc(aws, "describe_subnets", "Subnets", "subnet", selectors, vpc)
    }
    return tuple(sorted(subnets, key=lambda subnet: subnet.id))


def _security_group_ids(aws: Aws, selectors: Iterable[Selector], vpc: str) -> tuple[str, ...]:
    groups = _describe_in_vpc(aws, "describe_security_groups", "SecurityGroups", "group", selectors, vpc)
    return tuple(sorted({group["GroupId"] for group in groups}))


def _describe_in_vpc(
    aws: Aws, operation: str, result_key: str, filter_prefix: str, selectors: Iterable[Selector], vpc: str
) -> list[Json]:
    """Returns the VPC's resources that each selector term matches, so a resource can appear more than once.

    Another VPC's resources can have the same tags, and any such resource would fail the whole launch.
    """
    descriptions = []
    for selector in selectors:
        filters = filters_for(selector, f"{filter_prefix}-id", f"{filter_prefix}-name")
        filters.append({"Name": "vpc-id", "Values": [vpc]})
        descriptions += aws.collect("ec2", operation, result_key, Filters=filters, MaxResults=1000)
    return descriptions


def _placement_group(aws: Aws, selector: Selector) -> PlacementGroup | None:
    query = {"GroupIds": [selector.id]} if selector.id else {"GroupNames": [selector.name]}
    for group in aws.call("ec2", "describe_placement_groups", **query)["PlacementGroups"]:
        if group["State"] == "available":
            return PlacementGroup(group["GroupId"], group["Strategy"], group.get("PartitionCount", 0))
    return None
