"""The EC2 tags that mark a resource as Joiner's.

Ownership does not rest on Karpenter's tags, because a running Karpenter terminates instances that have all of those and
no NodeClaim. Instances get only the two that cost reports are keyed on.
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

_KARPENTER_POOL = "karpenter.sh/nodepool"
_EKS_CLUSTER = "eks:eks-cluster-name"
# Karpenter claims an instance only if it has one of these too: the first since version 1.0, and the second before.
# A node class cannot set them.
CLAIMED_BY_KARPENTER = ("karpenter.k8s.aws/ec2nodeclass", "karpenter.sh/managed-by")
_MAX_TAGS = 50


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


def with_cost_tags(pool_tags: Mapping[str, str]) -> dict[str, str]:
    """Returns the tags for a pool's instances and volumes, with Karpenter's tags for cost reports if there is room.

    A launch template must not get them, as Karpenter deletes any that has the cluster's name in that tag.
    """
    cost_tags = {_KARPENTER_POOL: pool_tags[POOL], _EKS_CLUSTER: pool_tags[CLUSTER]}
    has_room = len(pool_tags.keys() | cost_tags.keys() | {LAUNCH}) <= _MAX_TAGS
    return {**pool_tags, **cost_tags} if has_room else dict(pool_tags)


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
