"""The EC2 tags that mark a resource as Joiner's.

Joiner does not reuse Karpenter's tags, because a running Karpenter terminates instances that have those tags and no
NodeClaim.
"""

from collections.abc import Iterable, Mapping

from joiner.aws.clients import Json
from joiner.model.ec2.instances import Ownership

PREFIX = "joiner.dev/"
CLUSTER = PREFIX + "cluster"
POOL = PREFIX + "pool"
NODE_CLASS = PREFIX + "node-class"
LAUNCH = PREFIX + "launch"  # the client token of the CreateFleet call
CREATED = PREFIX + "created"  # on an adopted instance: when Karpenter launched it, in seconds since the epoch
ADOPTED = "adopted"  # the value of the LAUNCH tag on an instance that was adopted from Karpenter


def for_pool(cluster: str, pool: str, node_class: str, user_tags: Mapping[str, str]) -> dict[str, str]:
    """Returns the tags for a pool's resources. `user_tags` can replace the Name tag, but no ownership tag."""
    ownership_tags = {
        # The cloud controller manager and the load balancer controller look for this tag.
        f"kubernetes.io/cluster/{cluster}": "owned",
        CLUSTER: cluster,
        POOL: pool,
        NODE_CLASS: node_class,
    }
    return {"Name": f"{cluster}/{pool}", **user_tags, **ownership_tags}


def ownership(cluster: str, tags: Iterable[Json]) -> Ownership | None:
    """Returns what Joiner's tags say of an instance, or None if the instance is in none of this cluster's pools."""
    values = {tag["Key"]: tag["Value"] for tag in tags}
    if values.get(CLUSTER) != cluster or POOL not in values:
        return None
    created = values.get(CREATED, "")
    created_at = float(created) if created.isdecimal() else None
    return Ownership(values[POOL], values.get(NODE_CLASS, ""), values.get(LAUNCH, ""), created_at)


def specifications(tags: Mapping[str, str], *resource_types: str) -> list[Json]:
    """Returns the TagSpecifications that put the tags on new resources of each type."""
    tag_list = [{"Key": key, "Value": value} for key, value in sorted(tags.items())]
    return [{"ResourceType": resource_type, "Tags": tag_list} for resource_type in resource_types]
