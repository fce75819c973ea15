"""Lists Karpenter's nodes, and works out what adopting each would mean. Nothing here writes to the cluster or AWS."""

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
from joiner_cli.eks_cluster import EksCluster


@dataclass
class KarpenterNode:
    """One of Karpenter's NodeClaims, with its instance and its Node where they exist."""

    node_claim: Object
    node_claim_path: str  # on the API server
    instance: Instance | None
    node: Node | None
    # `compare_with_pools` fills in the rest.
    node_class: str = ""
    fingerprint: str = ""  # of the node template of Joiner's pool
    drifts: dict[str, str] = field(default_factory=dict)  # how the node differs from that template, by drift key
    has_expired: bool = False

    @property
    def name(self) -> str:
        return self.node.name if self.node else self.node_claim["metadata"]["name"]

    @property
    def pool(self) -> str:
        return str(karpenter.value_at(self.node_claim, "metadata", "labels", labels.NODE_POOL) or "")

    @property
    def created_at(self) -> float:
        """When the NodeClaim was created, or the instance's launch if that is earlier, as it is after a restore."""
        created_at = datetime.fromisoformat(self.node_claim["metadata"]["creationTimestamp"]).timestamp()
        return min(created_at, self.instance.launched_at) if self.instance else created_at

    @property
    def has_ended(self) -> bool:
        """Whether the Node has gone and the instance is terminating or terminated, which leaves only the NodeClaim."""
        return self.node is None and self.instance is not None and self.instance.is_terminating

    @property
    def skip_reason(self) -> str:
        """Why the node has to stay Karpenter's, or "" if it can be adopted."""
        if self.has_ended:
            return ""
        if karpenter.is_deleting(self.node_claim) or (self.node and self.node.deleting):
            return "Karpenter was removing it"
        if self.instance is None:
            return "EC2 lists no instance for it"
        if not self.instance.is_alive:
            return f"its instance is {self.instance.state}"
        return "" if self.node else "it has not joined the cluster yet"


def list_karpenter_nodes(eks: EksCluster) -> list[KarpenterNode]:
    """Returns an entry for each of Karpenter's NodeClaims, sorted by pool and name."""
    kind, claims = _list_node_claims(eks)
    instance_ids = [str(karpenter.value_at(claim, "status", "providerID") or "").rpartition("/")[2] for claim in claims]
    described = instances.find_all(eks.aws, eks.name, list(filter(None, instance_ids)))
    instances_by_id = {instance.id: instance for instance in described}
    nodes_by_id = {node.instance_id: node for node in KubeApi(eks.transport).nodes() if node.instance_id}
    entries = []
    for claim, instance_id in zip(claims, instance_ids, strict=True):
        path = f"{kind.path}/{claim['metadata']['name']}"
        entries.append(KarpenterNode(claim, path, instances_by_id.get(instance_id), nodes_by_id.get(instance_id)))
    return sorted(entries, key=lambda entry: (entry.pool, entry.name))


def compare_with_pools(joiner: Deployed, eks: EksCluster, config: Config, entries: list[KarpenterNode]) -> list[str]:
    """Records on each entry how it differs from Joiner's pool. Returns what would keep the pools from launching."""
    now = joiner.clock.now()
    pool_names = {entry.pool for entry in entries}
    pools = tuple(pool for pool in config.pools if pool.name in pool_names)
    min_image_age = config.cluster.rollout.min_image_age
    resolved = {
        name: selectors.resolve(joiner.aws, config.classes[name], eks.control_plane, now + 1, min_image_age)
        for name in {pool.node_class for pool in pools}
    }
    catalog = bucket.read_catalog(joiner.aws, joiner.settings.bucket) or Catalog({})
    snapshot = Snapshot(now, config.cluster, pools, config.classes, resolved, catalog)
    for entry in entries:
        _compare_with_pool(snapshot, entry)
    problems = [f"EC2NodeClass {name}: {result.problem}" for name, result in sorted(resolved.items()) if result.problem]
    if not catalog.types:
        problems.append("Joiner has finished no pass yet; try again in a minute")
    return problems


def _compare_with_pool(snapshot: Snapshot, entry: KarpenterNode) -> None:
    """Fills in the entry's node class, fingerprint, drifts and expiry, from the NodeClaim that Joiner would give it."""
    if not entry.instance:
        return
    node_template = snapshot.node_templates.get(entry.pool)
    if not node_template:
        return
    entry.node_class = node_template.node_class.name
    entry.fingerprint = node_template.fingerprint
    ownership = Ownership(entry.pool, entry.node_class, tags.ADOPTED, entry.created_at)
    claim = replace(
        transitions.rebuilt(snapshot, entry.instance, ownership),
        fingerprint=entry.fingerprint,
        subnet=entry.instance.subnet,
        security_groups=entry.instance.security_groups,
    )
    if entry.node:
        candidate = Candidate(snapshot, claim, entry.node)
        entry.drifts = dict(drifts(candidate, node_template))
        expires_at = candidate.expires_at
        entry.has_expired = expires_at is not None and expires_at <= snapshot.now


def _list_node_claims(eks: EksCluster) -> tuple[Kind, list[Object]]:
    """Returns the newest version of the NodeClaim kind that the cluster serves, and its objects."""
    for version in ("v1", "v1beta1"):
        kind = karpenter.NODE_CLAIMS._replace(version=version)
        claims = karpenter.list_objects(eks.transport, kind)
        if claims is not None:
            return kind, claims
    if karpenter.list_objects(eks.transport, Kind("karpenter.sh", "machines", "v1alpha5")):
        raise CommandError(
            "these nodes have Machines, from before Karpenter 0.32; upgrade it, or let Joiner replace them"
        )
    return karpenter.NODE_CLAIMS, []
