"""A Kubernetes Node, and the EC2 instance under it."""

from msgspec import Struct, field

from joiner.model.k8s.quantities import Resources
from joiner.model.k8s.taints import Taint


class Node(Struct, frozen=True, omit_defaults=True):
    name: str
    instance_id: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    capacity: Resources = {}
    allocatable: Resources = {}
    ready: bool = False
    deleting: bool = False
    protected_by: str = ""  # the annotation that forbids its disruption
    created_at: float = 0
    fingerprint: str = ""
    ignored_drift: tuple[str, ...] = field(
        default=(), name="excused"
    )  # the differences from its pool that it had when it was adopted
    has_finalizer: bool = False
    failing_condition: str = field(
        default="", name="ailment"
    )  # the condition that calls for repair, such as "Ready is Unknown"

    def has_taint(self, taint: Taint) -> bool:
        return any(taint.same_as(each) for each in self.taints)
