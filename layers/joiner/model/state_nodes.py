"""The capacity that is already paid for: nodes, and claims whose nodes are on the way."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import CPU, Resources, default_allocatable
from joiner.model.k8s.storage import Storage
from joiner.model.k8s.taints import BOOTING, Taint
from joiner.model.k8s.topology import PodTerm
from joiner.model.node_template import ONCE_READY
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot


@dataclass(frozen=True)
class StateNode:
    """A node as it is, or as it will be once it is ready."""

    name: str
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    allocatable: Resources
    pods: tuple[Pod, ...]  # with its DaemonSets' pods, and those preempting their way onto it
    held: Counter[PodShape]  # what it was bought for and has not yet received
    is_ready: bool
    is_open: bool  # to pods other than those that it holds
    requested: Resources  # of `pods`

    @cached_property
    def repelling(self) -> tuple[PodTerm, ...]:
        """The required anti-affinity terms of its pods."""
        return tuple(dict.fromkeys(term for pod in self.pods for term in pod.shape.anti_affinity if not term.weight))

    def with_pods(self, pods: Iterable[Pod], storage: Storage) -> "StateNode":
        return dataclasses.replace(self, pods=(own := tuple(pods)), requested=total_requests(own, storage))


def state_nodes_of(snapshot: Snapshot) -> list[StateNode]:
    """Running nodes first, as the scheduler will reach them first. Leaving nodes are left out."""
    claims = {claim.instance_id or claim.id: claim for claim in snapshot.state.claims}
    nodes = {node.instance_id or node.name: node for node in snapshot.nodes}
    state_nodes = [
        state_node_of(snapshot, nodes.get(key), claims.get(key))
        for key in (claims.keys() | nodes.keys()) - snapshot.leaving.keys()
        if (not nodes[key].deleting if key in nodes else claims[key].phase is not NodeClaimPhase.READY)
    ]
    going = (nodes[key] for key in snapshot.leaving if key in nodes) if snapshot.cluster.surge.namespaces else ()
    state_nodes += filter(None, (surging_node_of(snapshot, state_node_of(snapshot, node, None)) for node in going))
    state_nodes.sort(key=lambda state_node: (not state_node.is_ready, state_node.name))
    if snapshot.cluster.buffers:  # headroom is to keep no node that could go, and else the smallest
        state_nodes.sort(key=lambda state_node: (not state_node.is_ready, _idle_size(state_node)))
    return state_nodes


def surging_node_of(snapshot: Snapshot, leaving: StateNode) -> StateNode | None:
    """A pod that surges is still there when its successor is scheduled, and can keep that out of its whole zone."""
    namespaces = snapshot.cluster.surge.namespaces
    staying = [
        pod
        for pod in (
            leaving.pods
            if namespaces and snapshot.pool_statuses[leaving.labels.get(labels.NODE_POOL, "")].accepts_pods
            else ()
        )
        if pod.surges_in(namespaces) and any(t.key != labels.HOSTNAME and not t.weight for t in pod.shape.anti_affinity)
    ]
    closed = dataclasses.replace(leaving, held=Counter(), is_ready=False, is_open=False)
    return closed.with_pods(staying, snapshot.storage) if staying else None


def _idle_size(state_node: StateNode) -> int:
    return state_node.allocatable.get(CPU, 0) if all(pod.is_daemon_or_static for pod in state_node.pods) else 0


def outstanding_shapes(snapshot: Snapshot, claim: NodeClaim) -> Counter[PodShape]:
    held = Counter(dict(snapshot.held_shapes(claim)))
    pods = snapshot.pods_on(snapshot.node_of(claim))
    return held - Counter(pod.shape for pod in pods) if held else held


def total_requests(pods: Iterable[Pod], storage: Storage) -> Resources:
    """A volume that several of the pods share is attached once."""
    shapes: dict[PodShape, int] = {}
    attached = set[tuple[str, str]]()
    for pod in pods:
        shapes[pod.shape] = shapes.get(pod.shape, 0) + 1
        if pod.volume_claims:
            attached.update(storage.needs_of(pod).attachments)
    load = dict(Counter(resource for resource, _ in attached)) if attached else {}
    for shape, count in shapes.items():
        for resource, amount in shape.request_items:
            load[resource] = load.get(resource, 0) + amount * count
    return load


def state_node_of(snapshot: Snapshot, node: Node | None, claim: NodeClaim | None) -> StateNode:
    name = node.name if node else claim.id if claim else ""
    own, taints, allocatable = (node.labels, node.taints, node.allocatable) if node else ({}, (), {})
    is_open = is_ready = bool(node and node.ready)
    if claim and claim.phase is not NodeClaimPhase.READY:
        passing = BOOTING | {taint.key for taint in claim.startup_taints}
        own = claim.labels | ONCE_READY | own
        taints = (*claim.taints, *(taint for taint in taints if taint.key not in passing))
        # A device plugin advertises its resource only some time after the node registers.
        allocatable = claim.allocatable | {resource: amount for resource, amount in allocatable.items() if amount}
        is_ready, is_open = False, claim.offering is not None  # until EC2 has chosen, its labels are not all known
    own = {labels.HOSTNAME: name} | own | {labels.NODE_NAME_FIELD: name}

    pods = [pod for pod in snapshot.pods_on(node) if not pod.finished]
    held = outstanding_shapes(snapshot, claim) if claim else Counter()
    present = {(pod.namespace, pod.owner_name) for pod in pods if pod.owner_kind == "DaemonSet"}
    for each in snapshot.daemon_sets:
        if (each.namespace, each.name) not in present and each.runs_on(own, taints):
            load = total_requests((*pods, each.pod), snapshot.storage)
            fits = all(load[name] <= allocatable.get(name, default_allocatable(name)) for name in each.shape.requests)
            # One that does not fit may yet preempt its way in, but no other pod can count on having it near.
            pods.append(each.pod if fits else replace(each.pod, labels={}))
    pods += snapshot.nominated.get(name, ())
    allocatable = allocatable | _attach_limits(snapshot, claim) | snapshot.storage.attach_limits.get(name, {})
    return StateNode(
        name, own, taints, allocatable, tuple(pods), held, is_ready, is_open, total_requests(pods, snapshot.storage)
    )


def _attach_limits(snapshot: Snapshot, claim: NodeClaim | None) -> Resources:
    """Until its CSI driver reports them."""
    kind = snapshot.catalog.types.get(claim.offering.instance_type) if claim and claim.offering else None
    node_template = snapshot.node_templates.get(claim.pool) if claim else None
    return node_template.attach_limits(kind) if kind and node_template else {}
