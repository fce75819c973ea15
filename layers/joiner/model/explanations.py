"""What the last pass decided about each node and each pending pod. It is stored in the bucket for `joiner explain`."""

from msgspec import Struct, field

from joiner.model.ec2.catalog import Offering


class NodeExplanation(Struct, frozen=True):
    """Why one node is being removed, or why it stays."""

    node: str
    instance_id: str
    pool: str
    offering: Offering | None
    is_leaving: bool = field(name="goes")  # whether the node is being removed
    code: str  # a Reason if the node is being removed, and otherwise a BlockCode
    reason: str  # the same, in words
    is_shadow: bool = False  # whether its pool is in shadow mode, so that this only says what Joiner would do
    image: str = ""  # the id of its AMI, if Joiner has launched or adopted it
    kubelet_version: str = ""
    drift: str = ""  # how it has drifted, in words


class PolicyStatus(Struct, frozen=True):
    """The current state of one of the Cluster's policies."""

    setting: str  # the policy's name, such as "limits" or "canary"
    pool: str | None  # None for a policy of the whole cluster
    state: str  # in words


class Explanations(Struct, frozen=True):
    """The explanations of all nodes and policies, from one pass of consolidate."""

    at: float  # the time of the pass
    nodes: tuple[NodeExplanation, ...]
    released: bool = False  # whether an uninstall has taken Joiner's finalizers, taints and labels off the nodes
    policies: tuple[PolicyStatus, ...] = ()
    format: int = 1


class PodExplanation(Struct, frozen=True):
    """What is being done for one pending pod, or why it gets no node."""

    pod: str  # "namespace/name"
    code: str  # an UnschedulableCode, "Launching" or "Fits"
    reason: str  # the same, in words
    pools: dict[str, str] = {}  # for an unschedulable pod, why each pool launches no node for it


class PodExplanations(Struct, frozen=True):
    """The explanations of all pending pods, from one pass of provision."""

    at: float  # the time of the pass
    pods: tuple[PodExplanation, ...]
    format: int = 1
    requests: tuple[PodExplanation, ...] = ()  # of ProvisioningRequests, whose code is a condition's type or reason
