"""Stand-ins for what only an account can say."""

import re
from collections.abc import Sequence

from joiner.model.config.ami_aliases import alias_parameters
from joiner.model.config.node_class import Image, NodeClass, PlacementGroup, ResolvedClass, Subnet


def resolve_offline(node_class: NodeClass, zones: Sequence[str]) -> ResolvedClass:
    """What a class is taken to resolve to where there is no account to ask: every selector matches."""
    subnets = tuple(Subnet(f"subnet-{zone}", zone, usual_zone_id(zone), free_addresses=1) for zone in zones)
    suits = alias_parameters(*node_class.alias, version="") if node_class.alias else {"selected": ()}
    selector = node_class.placement_group
    group = PlacementGroup(selector.id or selector.name, "partition", partitions=7) if selector else None
    return ResolvedClass(subnets, ("sg",), tuple(Image(name, term) for name, term in suits.items()), group)


def usual_zone_id(zone: str) -> str:
    """us-east-1a gives use1-az1. Each account has its own mapping."""
    area, *directions, number = zone[:-1].split("-")
    initials = "".join(word[0] for each in directions for word in re.findall(r"north|south|.+", each))
    return f"{area}{initials}{number}-az{ord(zone[-1]) - ord('a') + 1}"
