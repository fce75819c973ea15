"""The zones of a plan or a simulation from files, which cannot ask an account where its subnets are."""

import typer

from joiner.manifests.reader import Manifests
from joiner.model.config.cluster import DEFAULT_REGION
from joiner.model.config.offline_node_class import usual_zone_id
from joiner.model.k8s import labels
from joiner.model.k8s.requirements import Term


def parse(text: str) -> list[str]:
    """Returns the distinct zones in the value of `--zones`, in their order."""
    zones = list(dict.fromkeys(zone.strip() for zone in text.split(",") if zone.strip()))
    regions = set(map(labels.region_of, zones))
    if not zones or "" in regions:
        raise typer.BadParameter("write zone names, as in us-west-2a,us-west-2b", param_hint="--zones")
    if len(regions) > 1:
        raise typer.BadParameter("a cluster's zones are all in one region", param_hint="--zones")
    return zones


def implied_by(manifests: Manifests) -> list[str]:
    """Returns zones a to c of the input's region, and any others there that its pools, Nodes and volumes name.

    The region is the Cluster's, or else the first that a pool, a Node, a volume or a pod names.
    """
    with_subnet = named_by_pools(manifests) + [node.labels.get(labels.ZONE, "") for node in manifests.objects.nodes]
    with_subnet += _named_by_volumes(manifests)
    regions = (
        *_regions_of_pools(manifests),
        *map(labels.region_of, (*with_subnet, *_named_by_pods(manifests))),
    )
    region = manifests.config.cluster.region or next(filter(None, regions), DEFAULT_REGION)
    further = sorted(zone for zone in with_subnet if labels.region_of(zone) == region)
    return list(dict.fromkeys((f"{region}a", f"{region}b", f"{region}c", *further)))


def mismatch(manifests: Manifests, zones: list[str]) -> str | None:
    """Returns a message if the Cluster or a pool is in another region than the zones."""
    region = labels.region_of(zones[0])
    if manifests.config.cluster.region not in (None, region):
        return f"the Cluster is in {manifests.config.cluster.region}, and this plan is for {region}; set --zones"
    if elsewhere := [zone for zone in named_by_pools(manifests) if labels.region_of(zone) not in ("", region)]:
        return f"a pool names {elsewhere[0]}, and this plan is for {region}; set --zones"
    zone_ids = (each for pool in manifests.config.pools for each in _listed_in(pool.requirements, labels.ZONE_ID))
    region_code = usual_zone_id(zones[0]).partition("-")[0]
    if elsewhere := [zone_id for zone_id in zone_ids if zone_id.partition("-")[0] != region_code]:
        return f"a pool names {elsewhere[0]}, and this plan is for {region}; set --zones"
    return None


def _regions_of_pools(manifests: Manifests) -> list[str]:
    named = (region for pool in manifests.config.pools for region in _listed_in(pool.requirements, labels.REGION))
    return [labels.region_of(f"{region}a") for region in named]


def _named_by_volumes(manifests: Manifests) -> list[str]:
    volumes = manifests.objects.storage.volumes.values()
    return [zone for volume in volumes for term in volume.node_affinity for zone in _listed_in(term)]


def named_by_pools(manifests: Manifests) -> list[str]:
    pools = manifests.config.pools
    from_labels = [pool.labels[labels.ZONE] for pool in pools if labels.ZONE in pool.labels]
    return [zone for pool in pools for zone in _listed_in(pool.requirements)] + from_labels


def _named_by_pods(manifests: Manifests) -> list[str]:
    shapes = dict.fromkeys(pod.shape for pod in manifests.objects.pods)
    return [zone for shape in shapes for term in shape.node_affinity for zone in _listed_in(term)]


def _listed_in(term: Term, key: str = labels.ZONE) -> list[str]:
    about_key = (each for each in term if labels.SYNONYMS.get(each.key, each.key) == key)
    return [value for requirement in about_key if requirement.operator == "In" for value in requirement.values]
