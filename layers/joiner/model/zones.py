"""Which Availability Zones Joiner is moving out of, by the Cluster's setting or after a zonal shift."""

from collections.abc import Iterable

from joiner.model.config.cluster import Cluster
from joiner.model.config.node_class import ResolvedClass
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node


def reasons_to_leave_zones(
    cluster: Cluster, shifted_zone_ids: Iterable[str], resolved_classes: Iterable[ResolvedClass], nodes: Iterable[Node]
) -> dict[str, str]:
    """Returns the zones to leave by name, each with the reason in words.

    A zonal shift gives a zone's id, and the Cluster gives its name or its id. The subnets and the nodes' labels show
    which name belongs to which id.
    """
    phrases = dict.fromkeys(shifted_zone_ids, "a zonal shift has moved traffic away from")
    phrases |= dict.fromkeys(cluster.zones_to_leave, "the Cluster asks to leave")
    if not phrases:
        return {}
    zones = [(subnet.zone, subnet.zone_id) for resolved in resolved_classes for subnet in resolved.subnets]
    zones += [(node.labels.get(labels.ZONE, ""), node.labels.get(labels.ZONE_ID, "")) for node in nodes]
    reasons = {}
    for zone, zone_id in zones:
        if phrase := phrases.get(zone) or phrases.get(zone_id):
            reasons[zone] = f"{phrase} {zone}"
    return reasons
