"""The label and annotation keys that Joiner reads and writes.

Nodes carry Karpenter's labels, so workloads need no change.
"""

import re

_VALUE = re.compile(r"(?:[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?")

REGION_PATTERN = r"[a-z]{2,4}(?:-[a-z]+)+-[0-9]+"
# An Availability Zone, a Local Zone such as us-west-2-lax-1a, or a Wavelength Zone such as us-east-1-wl1-bos-wlz-1.
ZONE_PATTERN = rf"({REGION_PATTERN})(?:[a-z]|-[a-z]+-[0-9]+[a-z]|(?:-[a-z0-9]+){{1,2}}-wlz-[0-9]+)"

# Kubernetes' and AWS's node labels.
ARCH = "kubernetes.io/arch"
OS = "kubernetes.io/os"
HOSTNAME = "kubernetes.io/hostname"
INSTANCE_TYPE = "node.kubernetes.io/instance-type"
WINDOWS_BUILD = "node.kubernetes.io/windows-build"
ZONE = "topology.kubernetes.io/zone"
REGION = "topology.kubernetes.io/region"
ZONE_ID = "topology.k8s.aws/zone-id"
EXCLUDE_FROM_LOAD_BALANCERS = "node.kubernetes.io/exclude-from-external-load-balancers"
EXCLUDED_BY_JOINER = "joiner"  # the value that Joiner gives the label above, so that it never removes someone else's
NODE_NAME_FIELD = "metadata.name"  # node affinity's matchFields key, which Joiner matches as if it were a label

# Karpenter's node labels.
NODE_POOL = "karpenter.sh/nodepool"
PROVISIONER_NAME = "karpenter.sh/provisioner-name"  # what Karpenter's alpha API has in place of NODE_POOL
CAPACITY_TYPE = "karpenter.sh/capacity-type"
# The labels that can show the capacity type of a node that another autoscaler launched.
CAPACITY_TYPE_LABELS = (CAPACITY_TYPE, "eks.amazonaws.com/capacityType", "node.kubernetes.io/lifecycle")
REGISTERED = "karpenter.sh/registered"
INITIALIZED = "karpenter.sh/initialized"
DO_NOT_SYNC_TAINTS = "karpenter.sh/do-not-sync-taints"
NODE_CLASS = "karpenter.k8s.aws/ec2nodeclass"
NITRO_SANDBOX = "karpenter.k8s.aws/nitro-sandbox"
PLACEMENT_GROUP = "karpenter.k8s.aws/placement-group-id"
PLACEMENT_PARTITION = "karpenter.k8s.aws/placement-group-partition"

INSTANCE_PREFIX = "karpenter.k8s.aws/instance-"  # the prefix of the labels that describe an instance type
TENANCY = INSTANCE_PREFIX + "tenancy"
RESERVATION = "karpenter.k8s.aws/capacity-reservation-id"
RESERVATION_LABELS = (
    RESERVATION,
    "karpenter.k8s.aws/capacity-reservation-type",
    "karpenter.k8s.aws/capacity-reservation-interruptible",
)
GPU_MANUFACTURER = INSTANCE_PREFIX + "gpu-manufacturer"
ACCELERATOR_COUNT = INSTANCE_PREFIX + "accelerator-count"

# The annotations with which Karpenter and Cluster Autoscaler protect a pod or a node from disruption.
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
DO_NOT_EVICT = "karpenter.sh/do-not-evict"
DO_NOT_CONSOLIDATE = "karpenter.sh/do-not-consolidate"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
NODE_PROTECTIONS = (DO_NOT_DISRUPT, DO_NOT_CONSOLIDATE, SCALE_DOWN_DISABLED)
DO_NOT_REPAIR = "karpenter.sh/do-not-repair"
DISRUPTION_COST = "karpenter.sh/disruption-cost"  # a pod's weight in the choice of nodes to consolidate

# Joiner's own keys.
FINGERPRINT = "joiner.dev/fingerprint"  # Node annotation: a digest of the manifests that the node was built from
ADOPTED_WITH = "joiner.dev/adopted-with"  # Node annotation: the drift that it already had when it was adopted
HELD_UNTIL = "joiner.dev/held-until"  # Node annotation: Joiner has cordoned it until this time, to bind pods to it
SURGE = "joiner.dev/surge"  # pod annotation: start a successor before evicting this pod
FINALIZER = "joiner.dev/termination"

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"  # a ReplicaSet deletes its cheapest pods first

# Surge detaches a pod from its ReplicaSet by moving the value of TEMPLATE_HASH to the label DETACHED_HASH.
# Two annotations record the ReplicaSet and the time.
TEMPLATE_HASH = "pod-template-hash"
DETACHED_HASH = "joiner.dev/pod-template-hash"
DETACHED_FROM = "joiner.dev/detached-from"
DETACHED_AT = "joiner.dev/detached-at"

# Deprecated and driver-specific labels, each with the standard label whose value it repeats.
SYNONYMS = {
    "beta.kubernetes.io/arch": ARCH,
    "beta.kubernetes.io/os": OS,
    "beta.kubernetes.io/instance-type": INSTANCE_TYPE,
    "failure-domain.beta.kubernetes.io/zone": ZONE,
    "failure-domain.beta.kubernetes.io/region": REGION,
    "topology.ebs.csi.aws.com/zone": ZONE,
}

_INSTANCE_ATTRIBUTES = (
    *("category", "family", "generation", "size", "memory", "hypervisor", "capability-flex"),
    *("cpu", "cpu-manufacturer", "cpu-sustained-clock-speed-mhz"),
    *("encryption-in-transit-supported", "local-nvme", "ebs-bandwidth", "network-bandwidth"),
    *("gpu-name", "gpu-manufacturer", "gpu-count", "gpu-memory"),
    *("accelerator-name", "accelerator-manufacturer", "accelerator-count"),
)

# Labels whose value follows from what is launched. A NodePool can require them, but cannot assign them.
DERIVED = frozenset(
    {ARCH, OS, INSTANCE_TYPE, WINDOWS_BUILD, ZONE, REGION, ZONE_ID, CAPACITY_TYPE}
    | {NODE_CLASS, NITRO_SANDBOX, PLACEMENT_GROUP}
    | {INSTANCE_PREFIX + attribute for attribute in _INSTANCE_ATTRIBUTES}
    | set(RESERVATION_LABELS)
    | SYNONYMS.keys()
)
WELL_KNOWN = DERIVED | {TENANCY, PLACEMENT_PARTITION}  # a NodePool may assign any other label


def with_synonyms(labels: dict[str, str]) -> dict[str, str]:
    """Returns the labels, plus the synonyms of the standard labels among them."""
    return labels | {synonym: labels[key] for synonym, key in SYNONYMS.items() if key in labels}


def region_of(zone: str) -> str:
    """Returns the region in a zone's name, or "" if the text is not the name of a zone."""
    match = re.fullmatch(ZONE_PATTERN, zone)
    return match[1] if match else ""


def is_valid_value(text: str) -> bool:
    """Whether Kubernetes accepts the text as a label's value."""
    return _VALUE.fullmatch(text) is not None


def protects(annotation: str) -> bool:
    """Whether this value of an annotation such as do-not-disrupt turns the protection on.

    A misspelt "true" protects too, because keeping a node costs less than losing a pod.
    """
    return annotation.lower() not in ("", "false")


def in_domain(key: str, *domains: str) -> bool:
    """Whether the key's prefix is one of these DNS domains, or a subdomain of one."""
    prefix = key.rpartition("/")[0]
    return any(prefix == domain or prefix.endswith("." + domain) for domain in domains)
