"""The parts of Kubernetes objects that Joiner reads, as structs that mirror the API's JSON.

Every other field, including a container's env and args, is skipped without being decoded. `decode` turns these structs
into the model's types.
"""

from datetime import datetime
from functools import lru_cache
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Raw, Struct, field

from joiner.model.k8s import labels
from joiner.model.k8s.quantities import saturated_thousandths

Count = Annotated[int, Meta(ge=0)]
Weight = Annotated[int, Meta(ge=1)]
Time = Annotated[datetime, Meta(tz=True)]


class Quantity(int):
    """A resource quantity, such as 500m or 2Gi, in thousandths of a unit."""


def decode_quantity(_: type, value: object) -> Quantity:
    """Returns the Quantity for a JSON string or number. This is msgspec's `dec_hook` for these structs."""
    if isinstance(value, str):
        return _parse_quantity(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError("Expected a quantity, such as 500m or 2Gi")
    return _parse_quantity(str(value))


@lru_cache(maxsize=4096)  # a cluster's pods repeat the same few quantities
def _parse_quantity(text: str) -> Quantity:
    return Quantity(saturated_thousandths(text))


class Wire(Struct, frozen=True, rename="camel", gc=False):
    """The base of every struct here. As a field's type, it stands for an object whose content Joiner ignores.

    The structs form no reference cycles, so the garbage collector need not track the many that a large list creates.
    """


class Owner(Wire, frozen=True):
    """An OwnerReference."""

    kind: str
    name: str
    controller: bool | None = None


class Annotations(Wire, frozen=True):
    """The annotations that Joiner reads, on any kind of object. A missing annotation reads as an empty string."""

    do_not_disrupt: str = field(default="", name=labels.DO_NOT_DISRUPT)
    do_not_evict: str = field(default="", name=labels.DO_NOT_EVICT)
    do_not_consolidate: str = field(default="", name=labels.DO_NOT_CONSOLIDATE)
    safe_to_evict: str = field(default="", name=labels.SAFE_TO_EVICT)
    do_not_repair: str = field(default="", name=labels.DO_NOT_REPAIR)
    disruption_cost: str = field(default="", name=labels.DISRUPTION_COST)
    scale_down_disabled: str = field(default="", name=labels.SCALE_DOWN_DISABLED)
    deletion_cost: str = field(default="", name=labels.DELETION_COST)
    fingerprint: str = field(default="", name=labels.FINGERPRINT)
    adopted_with: str = field(default="", name=labels.ADOPTED_WITH)
    held_until: str = field(default="", name=labels.HELD_UNTIL)
    surge: str = field(default="", name=labels.SURGE)
    detached_from: str = field(default="", name=labels.DETACHED_FROM)
    detached_at: str = field(default="", name=labels.DETACHED_AT)
    consumed_request: str = field(default="", name="autoscaling.x-k8s.io/consume-provisioning-request")
    volcano_group: str = field(default="", name="scheduling.k8s.io/group-name")
    required_topology: str = field(default="", name="kueue.x-k8s.io/podset-required-topology")
    mirror: str = field(default="", name="kubernetes.io/config.mirror")
    default_class: str = field(default="", name="storageclass.kubernetes.io/is-default-class")
    beta_default_class: str = field(default="", name="storageclass.beta.kubernetes.io/is-default-class")
    selected_node: str = field(default="", name="volume.kubernetes.io/selected-node")
    bind_completed: str = field(default="", name="pv.kubernetes.io/bind-completed")


class Metadata(Wire, frozen=True):
    """An object's ObjectMeta."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: Annotations = Annotations()
    owner_references: tuple[Owner, ...] = ()
    finalizers: tuple[str, ...] = ()
    creation_timestamp: Time | None = None
    deletion_timestamp: Time | None = None

    @property
    def key(self) -> str:
        """The object's "namespace/name". A manifest file may leave the namespace out."""
        return f"{self.namespace or 'default'}/{self.name}"


class PartialMetadata(Metadata, frozen=True):
    """The metadata of an object of which some fields could not be decoded. See `parsing.parse_object`."""

    problem: str = ""


class Condition(Wire, frozen=True):
    type: str
    status: str = ""
    reason: str = ""


class Expression(Wire, frozen=True):
    """A requirement in a label selector or a node selector."""

    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: tuple[str, ...] = ()


class LabelSelector(Wire, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Expression, ...] = ()


class NodeSelectorTerm(Wire, frozen=True):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class NodeSelector(Wire, frozen=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class Preference(Wire, frozen=True):
    """A PreferredSchedulingTerm of a node affinity."""

    weight: Weight
    preference: NodeSelectorTerm


class NodeAffinity(Wire, frozen=True):
    required: NodeSelector | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[Preference, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class PodTerm(Wire, frozen=True):
    """A PodAffinityTerm."""

    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class WeightedPodTerm(Wire, frozen=True):
    weight: Weight
    pod_affinity_term: PodTerm


class PodAffinity(Wire, frozen=True):
    """A PodAffinity or a PodAntiAffinity."""

    required: tuple[PodTerm, ...] = field(default=(), name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[WeightedPodTerm, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class Affinity(Wire, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class Spread(Wire, frozen=True):
    """A TopologySpreadConstraint."""

    topology_key: str
    max_skew: Annotated[int, Meta(ge=1)]
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"] = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    min_domains: int = 1
    match_label_keys: tuple[str, ...] = ()
    node_affinity_policy: Literal["Honor", "Ignore"] = "Honor"
    node_taints_policy: Literal["Honor", "Ignore"] = "Ignore"


class Toleration(Wire, frozen=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""


class Resources(Wire, frozen=True):
    """The ResourceRequirements of a container or a pod."""

    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}


class Port(Wire, frozen=True):
    container_port: int = 0
    host_port: int = 0
    protocol: str = "TCP"
    host_ip: str = field(default="", name="hostIP")


class Container(Wire, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    ports: tuple[Port, ...] = ()
    restart_policy: str = ""


class ClaimSource(Wire, frozen=True):
    """A pod volume's reference to a PersistentVolumeClaim."""

    claim_name: str


class VolumeClaimSpec(Wire, frozen=True):
    volume_name: str = ""
    storage_class_name: str | None = None
    access_modes: tuple[str, ...] = ()


class VolumeClaimStatus(Wire, frozen=True):
    phase: str = ""


class VolumeClaim(Wire, frozen=True):
    """A PersistentVolumeClaim, or a template for PersistentVolumeClaims."""

    metadata: Metadata = Metadata()
    spec: VolumeClaimSpec = VolumeClaimSpec()
    status: VolumeClaimStatus = VolumeClaimStatus()


class Ephemeral(Wire, frozen=True):
    """A generic ephemeral volume, for which Kubernetes creates a PersistentVolumeClaim."""

    volume_claim_template: VolumeClaim = VolumeClaim()


class Volume(Wire, frozen=True):
    """An entry in a pod's volumes."""

    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Ephemeral | None = None
    # kube-scheduler keeps two pods that name the same one of these disks off one node.
    aws_elastic_block_store: Wire | None = None
    iscsi: Wire | None = None
    rbd: Wire | None = None


class PodResourceClaim(Wire, frozen=True):
    """An entry in a pod's resourceClaims, or in its resourceClaimStatuses."""

    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class WorkloadRef(Wire, frozen=True):
    name: str = ""
    pod_group: str = ""
    pod_group_replica_key: str = ""


class SchedulingGroup(Wire, frozen=True):
    pod_group_name: str = ""


class PodSpec(Wire, frozen=True):
    containers: tuple[Container, ...]
    init_containers: tuple[Container, ...] = ()
    resources: Resources | None = None
    overhead: dict[str, Quantity] = {}
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    topology_spread_constraints: tuple[Spread, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    volumes: tuple[Volume, ...] = ()
    resource_claims: tuple[PodResourceClaim, ...] = ()
    scheduling_gates: tuple[Wire, ...] = ()
    scheduler_name: str = ""
    workload_ref: WorkloadRef | None = None  # the pod's gang in Kubernetes 1.35
    scheduling_group: SchedulingGroup | None = None  # and from 1.36 on
    host_network: bool = False
    priority: int = 0
    priority_class_name: str = ""
    runtime_class_name: str = ""
    service_account_name: str = ""
    termination_grace_period_seconds: int = 30


class GrantedResources(Wire, frozen=True):
    requests: dict[str, Quantity] = {}


class ContainerStatus(Wire, frozen=True):
    """What the kubelet has given a container, which differs from its spec during an in-place resize."""

    name: str = ""
    resources: GrantedResources | None = None
    allocated_resources: dict[str, Quantity] = {}


class PodStatus(Wire, frozen=True):
    phase: str = ""
    conditions: tuple[Condition, ...] = ()
    nominated_node_name: str = ""
    start_time: Time | None = None
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodResourceClaim, ...] = ()
    resize: str = ""  # what Kubernetes before 1.33 has in place of the PodResizePending condition


class Pod(Wire, frozen=True):
    """A Pod, or a workload's pod template."""

    spec: PodSpec
    metadata: Metadata = Metadata()
    status: PodStatus = PodStatus()


class Taint(Wire, frozen=True, omit_defaults=True):
    """A Node's taint. Joiner patches the whole list of taints, so this struct must keep every field."""

    key: str
    effect: str
    value: str = ""
    time_added: str | None = None  # as text, so that no value can make the list unreadable


class NodeSpec(Wire, frozen=True):
    provider_id: str = field(default="", name="providerID")
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class NodeInfo(Wire, frozen=True):
    kubelet_version: str = ""


class NodeStatus(Wire, frozen=True):
    node_info: NodeInfo = NodeInfo()
    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}
    conditions: tuple[Condition, ...] = ()


class Node(Wire, frozen=True):
    metadata: Metadata
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class WorkloadSpec(Wire, frozen=True):
    """The fields that Joiner reads from the specs of all workload kinds. Each kind has only some of the fields."""

    template: Pod
    selector: LabelSelector | None = None
    replicas: Count = 1
    parallelism: Count = 1
    completions: Count | None = None
    suspend: bool = False
    volume_claim_templates: tuple[VolumeClaim, ...] = ()


class WorkloadStatus(Wire, frozen=True):
    conditions: tuple[Condition, ...] = ()


class Workload(Wire, frozen=True):
    """A Deployment, ReplicaSet, StatefulSet, Job or DaemonSet."""

    metadata: Metadata
    spec: WorkloadSpec
    status: WorkloadStatus = WorkloadStatus()


class ReferringRolloutSpec(Wire, frozen=True):
    replicas: Count = 1


class ReferringRollout(Wire, frozen=True):
    """An Argo Rollout that has a workloadRef in place of a pod template."""

    metadata: Metadata
    spec: ReferringRolloutSpec


class PodTemplate(Wire, frozen=True):
    metadata: Metadata
    template: Pod

    def as_workload(self) -> Workload:
        """Returns this template as a workload with no replicas."""
        return Workload(self.metadata, WorkloadSpec(self.template, replicas=0))


# A number of pods, or a percentage such as "25%".
CountOrPercent = Count | Annotated[str, Meta(pattern=r"\A[+-]?[0-9]+%\Z")]


class PodBudgetSpec(Wire, frozen=True):
    selector: LabelSelector | None = None
    min_available: CountOrPercent | None = None
    max_unavailable: CountOrPercent | None = None
    unhealthy_pod_eviction_policy: str = ""


class PodBudgetStatus(Wire, frozen=True):
    disruptions_allowed: int | None = None


class PodDisruptionBudget(Wire, frozen=True):
    """A PodDisruptionBudget."""

    metadata: Metadata
    spec: PodBudgetSpec = PodBudgetSpec()
    status: PodBudgetStatus = PodBudgetStatus()


class AttachmentSource(Wire, frozen=True):
    persistent_volume_name: str = ""


class AttachmentSpec(Wire, frozen=True):
    node_name: str
    source: AttachmentSource = AttachmentSource()


class VolumeAttachment(Wire, frozen=True):
    spec: AttachmentSpec
    metadata: Metadata = Metadata()


class Csi(Wire, frozen=True):
    """A PersistentVolume's CSI source."""

    driver: str


class VolumeAffinity(Wire, frozen=True):
    required: NodeSelector | None = None


class PersistentVolumeSpec(Wire, frozen=True):
    storage_class_name: str = ""
    csi: Csi | None = None
    aws_elastic_block_store: Wire | None = None  # set on a volume of the in-tree EBS plugin
    node_affinity: VolumeAffinity = VolumeAffinity()


class PersistentVolume(Wire, frozen=True):
    metadata: Metadata
    spec: PersistentVolumeSpec = PersistentVolumeSpec()


class TopologyValues(Wire, frozen=True):
    """A topology label, and the values that a StorageClass allows for that label."""

    key: str
    values: tuple[str, ...]


class TopologyTerm(Wire, frozen=True):
    """An entry in a StorageClass's allowedTopologies."""

    match_label_expressions: tuple[TopologyValues, ...] = ()


class StorageClass(Wire, frozen=True):
    metadata: Metadata
    provisioner: str
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()


class AttachLimit(Wire, frozen=True):
    """The number of volumes that a CSI driver can attach to a node. None means no limit."""

    count: int | None = None


class CsiDriver(Wire, frozen=True):
    """An entry in a CSINode's drivers."""

    name: str
    allocatable: AttachLimit = AttachLimit()


class CsiNodeSpec(Wire, frozen=True):
    drivers: tuple[CsiDriver, ...] | None = None


class CsiNode(Wire, frozen=True):
    metadata: Metadata
    spec: CsiNodeSpec = CsiNodeSpec()


class Overhead(Wire, frozen=True):
    """The resources that a RuntimeClass adds to each of its pods."""

    pod_fixed: dict[str, Quantity] = {}


class Scheduling(Wire, frozen=True):
    """The node selector and tolerations that a RuntimeClass adds to each of its pods."""

    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()


class RuntimeClass(Wire, frozen=True):
    metadata: Metadata
    overhead: Overhead = Overhead()
    scheduling: Scheduling = Scheduling()


class PriorityClass(Wire, frozen=True):
    metadata: Metadata
    value: int


class SecurityGroupPolicySpec(Wire, frozen=True):
    pod_selector: LabelSelector | None = None
    service_account_selector: LabelSelector | None = None


class SecurityGroupPolicy(Wire, frozen=True):
    """The VPC resource controller's choice of the pods that get security groups of their own."""

    metadata: Metadata
    spec: SecurityGroupPolicySpec = SecurityGroupPolicySpec()


class ServiceAccount(Wire, frozen=True):
    metadata: Metadata


class AnyObject(Wire, frozen=True):
    metadata: Metadata


class Namespace(Wire, frozen=True):
    metadata: Metadata


class ListMetadata(Wire, frozen=True):
    resource_version: str = ""
    next_page: str = field(default="", name="continue")  # the token for the next page; empty on the last page


Item = TypeVar("Item")


class Page(Wire, Generic[Item], frozen=True):
    """One page of a list response."""

    metadata: ListMetadata
    items: list[Item]


class StatusDetails(Wire, frozen=True):
    retry_after_seconds: int = 0


class Status(Wire, frozen=True):
    """The API server's account of a failure."""

    code: int = 0
    message: str = ""
    details: StatusDetails = StatusDetails()


class WatchEvent(Wire, frozen=True):
    """One event of a watch."""

    type: str
    object: Raw  # left undecoded, because an ERROR event carries a Status instead of the watched kind
