"""Resolves a node class without an AWS account, for validation and offline plans."""

import re
from collections.abc import Sequence

from joiner.model.config.ami_aliases import alias_parameters
from joiner.model.config.node_class import Image, NodeClass, PlacementGroup, ResolvedClass, Subnet
from joiner.model.k8s.labels import region_of


def resolve_offline(node_class: NodeClass, zones: Sequence[str]) -> ResolvedClass:
    """Returns made-up subnets, AMIs and groups for a node class, as if every selector for them matched."""
    subnets = tuple(Subnet(f"subnet-{zone}", zone, usual_zone_id(zone), free_addresses=1) for zone in zones)
    requirements_by_image = alias_parameters(*node_class.alias, version="") if node_class.alias else {"selected": ()}
    images = tuple(Image(name, requirements) for name, requirements in requirements_by_image.items())
    selector = node_class.placement_group
    placement_group = PlacementGroup(selector.id or selector.name, "partition", partitions=7) if selector else None
    return ResolvedClass(subnets, ("sg",), images, placement_group)


def usual_zone_id(zone: str) -> str:
    """Returns a plausible id for a zone, such as use1-az1 for us-east-1a. The real mapping differs by account."""
    region = region_of(zone)
    area, *directions, number = region.split("-")
    # "southeast" is two words, and gives "se".
    initials = "".join(word[0] for direction in directions for word in re.findall(r"north|south|.+", direction))
    place = zone.removeprefix(region)[:-1].replace("-", "")  # such as lax1, for a Local Zone
    index = ord(zone[-1]) - ord("a") + 1 if zone[-1].isalpha() else zone[-1]
    return "-".join(filter(None, (f"{area}{initials}{number}", place, f"az{index}")))
