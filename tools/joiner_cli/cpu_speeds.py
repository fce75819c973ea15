"""What `joiner plan` and `joiner savings` say about the speed of a fleet's processors."""

from collections.abc import Iterable

from joiner.model.ec2.catalog import Catalog
from joiner.model.ec2.cpu_speed import cpu_speed
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import CPU
from joiner.model.plan import NewNode
from joiner.model.snapshot import Snapshot

LEAST_SLOWDOWN = 0.05  # a smaller difference is within the noise of the figures


def mean_speed(catalog: Catalog, instance_types: Iterable[str]) -> float | None:
    """Returns the mean speed of the vCPUs of nodes of these types, or None if the catalogue has none of them."""
    known = [catalog.types[name] for name in instance_types if name in catalog.types]
    vcpus = sum(instance_type.vcpu for instance_type in known)
    if not vcpus:
        return None
    return round(sum(instance_type.vcpu * cpu_speed(instance_type.name) for instance_type in known) / vcpus, 3)


def slowdown(snapshot: Snapshot, launch: Iterable[NewNode]) -> float | None:
    """Returns how much slower the vCPUs are for the running pods that move to new nodes, or None if hardly at all.

    Pods count by their CPU requests. The fleet's mean would mislead: it also falls when an idle fast node is removed.
    """
    node_types = {node.name: node.labels.get(labels.INSTANCE_TYPE, "") for node in snapshot.nodes}
    work_before = work_after = 0.0
    for node in launch:
        for pod in node.real_pods:
            if old_type := node_types.get(pod.node):
                millicores = max(pod.shape.requests.get(CPU, 0), 1)
                work_before += millicores * cpu_speed(old_type)
                work_after += millicores * cpu_speed(node.offerings[0].instance_type)
    share = round(1 - work_after / work_before, 3) if work_before else 0
    return share if share >= LEAST_SLOWDOWN else None


def describe_slowdown(share: float) -> str:
    """Returns the warning for a saving that has this `slowdown`."""
    return (
        f"Some or all of the saving comes from slower processors: pods that move to new nodes get vCPUs that are "
        f"{share:.0%} slower. A pool's optimizeFor: performance or minCpuSpeed takes speed into account."
    )
