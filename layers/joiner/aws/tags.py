"""The tags that say what Joiner owns.

They are Joiner's own, because a running Karpenter ends instances that bear its tags and have no NodeClaim.
"""

from collections.abc import Iterable, Mapping

from joiner.aws.clients import Json
from joiner.model.ec2.instances import Ownership

PREFIX = "joiner.dev/"
CLUSTER = PREFIX + "cluster"
POOL = PREFIX + "pool"
NODE_CLASS = PREFIX + "node-class"
LAUNCH = PREFIX + "launch"
CREATED = PREFIX + "created"  # in seconds, on an adopted instance
ADOPTED = "adopted"  # in place of a launch's token


def for_pool(cluster: str, pool: str, node_class: str, user_tags: Mapping[str, str]) -> dict[str, str]:
    # The cloud controller manager and the load balancer controller look for the kubernetes.io tag.
    own = {f"kubernetes.io/cluster/{cluster}": "owned", CLUSTER: cluster, POOL: pool, NODE_CLASS: node_class}
    return {"Name": f"{cluster}/{pool}", **user_tags, **own}


def ownership(cluster: str, tags: Iterable[Json]) -> Ownership | None:
    values = {tag["Key"]: tag["Value"] for tag in tags}
    if values.get(CLUSTER) != cluster or POOL not in values:
        return None
    created_at = float(text) if (text := values.get(CREATED, "")).isdecimal() else None
    return Ownership(values[POOL], values.get(NODE_CLASS, ""), values.get(LAUNCH, ""), created_at)


def specifications(tags: Mapping[str, str], *resource_types: str) -> list[Json]:
    pairs = [{"Key": key, "Value": value} for key, value in sorted(tags.items())]
    return [{"ResourceType": resource_type, "Tags": pairs} for resource_type in resource_types]
