"""Karpenter's nodes, and what adopting each would mean. It only reads."""

from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from joiner.aws import instances, selectors, tags
from joiner.kube import karpenter
from joiner.kube.api import KubeApi
from joiner.kube.karpenter import Kind, Object
from joiner.model.config.cluster import Config
from joiner.model.ec2.catalog import Catalog
from joiner.model.ec2.instances import Instance, Ownership
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.drift import drifts
from joiner.planning.nodeclaim import transitions
from joiner.state import bucket
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.survey import Survey


@dataclass
class Adoptee:
    node_claim: Object
    path: str
    instance: Instance | None
    node: Node | None
    obstacle: str = ""  # why it has to stay Karpenter's
    node_class: str = ""
    fingerprint: str = ""
    differences: dict[str, str] = field(default_factory=dict)  # from its pool, by key
    has_expired: bool = False

    @property
    def name(self) -> str:
        return self.node.name if self.node else self.node_claim["metadata"]["name"]

    @property
    def pool(self) -> str:
        return str(karpenter.at(self.node_claim, "metadata", "labels", labels.NODE_POOL) or "")

    @property
    def created_at(self) -> float:
        own = datetime.fromisoformat(self.node_claim["metadata"]["creationTimestamp"]).timestamp()
        return min(own, self.instance.launched_at) if self.instance else own  # a restored NodeClaim is younger

    @property
    def has_ended(self) -> bool:
        return self.node is None and self.instance is not None and self.instance.ending


def adoptees(survey: Survey) -> list[Adoptee]:
    kind, found = _node_claims(survey)
    ids = [str(karpenter.at(each, "status", "providerID") or "").rpartition("/")[2] for each in found]
    running = {each.id: each for each in instances.find_all(survey.aws, survey.name, list(filter(None, ids)))}
    nodes = {node.instance_id: node for node in KubeApi(survey.transport).nodes() if node.instance_id}
    listed = [
        Adoptee(each, f"{kind.path}/{each['metadata']['name']}", running.get(own), nodes.get(own))
        for each, own in zip(found, ids, strict=True)
    ]
    for each in listed:
        each.obstacle = _obstacle(each)
    return sorted(listed, key=lambda each: (each.pool, each.name))


def compare_with_pools(joiner: Deployed, survey: Survey, config: Config, found: list[Adoptee]) -> list[str]:
    """Notes how each differs from its pool. Returns what would keep a pool from launching."""
    now, names = joiner.clock.now(), {each.pool for each in found}
    pools = tuple(pool for pool in config.pools if pool.name in names)
    used = {pool.node_class for pool in pools}
    resolved = {
        name: selectors.resolve(
            joiner.aws, config.classes[name], survey.plane, now + 1, config.cluster.rollout.min_image_age
        )
        for name in used
    }
    catalog = bucket.read_catalog(joiner.aws, joiner.settings.bucket) or Catalog({})
    snapshot = Snapshot(now, config.cluster, pools, config.classes, resolved, catalog)
    for each in found:
        if each.instance and (node_template := snapshot.node_templates.get(each.pool)):
            each.node_class, each.fingerprint = node_template.node_class.name, node_template.fingerprint
            ownership = Ownership(each.pool, each.node_class, tags.ADOPTED, each.created_at)
            claim = replace(
                transitions.rebuilt(snapshot, each.instance, ownership),
                fingerprint=each.fingerprint,
                subnet=each.instance.subnet,
                security_groups=each.instance.security_groups,
            )
            if each.node:
                candidate = Candidate(snapshot, claim, each.node)
                each.differences = dict(drifts(candidate, node_template))
                each.has_expired = (moment := candidate.expires_at) is not None and moment <= now
    problems = [f"EC2NodeClass {name}: {own.problem}" for name, own in sorted(resolved.items()) if own.problem]
    return problems + ([] if catalog.types else ["Joiner has finished no pass yet; try again in a minute"])


def _node_claims(survey: Survey) -> tuple[Kind, list[Object]]:
    for version in ("v1", "v1beta1"):
        kind = karpenter.NODE_CLAIMS._replace(version=version)
        if (found := karpenter.listed(survey.transport, kind)) is not None:
            return kind, found
    if karpenter.listed(survey.transport, Kind("karpenter.sh", "machines", "v1alpha5")):
        raise CommandError(
            "these nodes have Machines, from before Karpenter 0.32; upgrade it, or let Joiner replace them"
        )
    return karpenter.NODE_CLAIMS, []


def _obstacle(each: Adoptee) -> str:
    if each.has_ended:
        return ""
    if karpenter.is_deleting(each.node_claim) or (each.node and each.node.deleting):
        return "Karpenter was removing it"
    if each.instance is None:
        return "EC2 lists no instance for it"
    if not each.instance.alive:
        return f"its instance is {each.instance.state}"
    return "" if each.node else "it has not joined the cluster yet"
