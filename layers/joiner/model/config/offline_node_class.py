"""Resolves a node class without an AWS account, for validation and offline plans."""

import re
from collections.abc import Sequence

from joiner.model.config.ami_aliases import alias_parameters
from joiner.model.config.node_class import Image, NodeClass, PlacementGroup, ResolvedClass, Subnet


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
    region, letter = zone[:-1], zone[-1]
    area, *directions, number = region.split("-")
    # "southeast" is two words, and gives "se".
    initials = "".join(word[0] for direction in directions for word in re.findall(r"north|south|.+", direction))
    return f"{area}{initials}{number}-az{ord(letter) - ord('a') + 1}"
