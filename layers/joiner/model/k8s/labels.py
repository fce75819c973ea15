"""Names that Kubernetes and Karpenter have fixed. Nodes carry Karpenter's, so workloads need no change."""

ARCH = "kubernetes.io/arch"
OS = "kubernetes.io/os"
HOSTNAME = "kubernetes.io/hostname"
INSTANCE_TYPE = "node.kubernetes.io/instance-type"
WINDOWS_BUILD = "node.kubernetes.io/windows-build"
ZONE = "topology.kubernetes.io/zone"
REGION = "topology.kubernetes.io/region"
ZONE_ID = "topology.k8s.aws/zone-id"
EXCLUDE_FROM_LOAD_BALANCERS = "node.kubernetes.io/exclude-from-external-load-balancers"
BY_JOINER = "joiner"  # as that label's value, so that someone else's is never taken off
NODE_NAME_FIELD = "metadata.name"  # matchFields is matched as if it were a label

NODE_POOL = "karpenter.sh/nodepool"
PROVISIONER_NAME = "karpenter.sh/provisioner-name"
CAPACITY_TYPE = "karpenter.sh/capacity-type"
OF_CAPACITY_TYPE = (CAPACITY_TYPE, "eks.amazonaws.com/capacityType", "node.kubernetes.io/lifecycle")
REGISTERED = "karpenter.sh/registered"
INITIALIZED = "karpenter.sh/initialized"
DO_NOT_SYNC_TAINTS = "karpenter.sh/do-not-sync-taints"
NODE_CLASS = "karpenter.k8s.aws/ec2nodeclass"
NITRO_SANDBOX = "karpenter.k8s.aws/nitro-sandbox"
PLACEMENT_GROUP = "karpenter.k8s.aws/placement-group-id"
PLACEMENT_PARTITION = "karpenter.k8s.aws/placement-group-partition"

INSTANCE = "karpenter.k8s.aws/instance-"
TENANCY = INSTANCE + "tenancy"
RESERVATION = "karpenter.k8s.aws/capacity-reservation-id"
OF_RESERVATION = (RESERVATION, *(RESERVATION.removesuffix("id") + name for name in ("type", "interruptible")))
GPU_MANUFACTURER = INSTANCE + "gpu-manufacturer"
ACCELERATOR_COUNT = INSTANCE + "accelerator-count"

DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
DO_NOT_EVICT = "karpenter.sh/do-not-evict"
DO_NOT_CONSOLIDATE = "karpenter.sh/do-not-consolidate"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
NODE_PROTECTIONS = (DO_NOT_DISRUPT, DO_NOT_CONSOLIDATE, SCALE_DOWN_DISABLED)

FINGERPRINT = "joiner.dev/fingerprint"
ADOPTED_WITH = "joiner.dev/adopted-with"
SURGE = "joiner.dev/surge"
TEMPLATE_HASH = "pod-template-hash"
DETACHED_HASH = "joiner.dev/pod-template-hash"  # this label and the next two annotations are on a detached pod
DETACHED_FROM = "joiner.dev/detached-from"
DETACHED_AT = "joiner.dev/detached-at"
FINALIZER = "joiner.dev/termination"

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

# Labels whose value follows from what is launched. A pool can ask for them, but cannot assign them.
DERIVED = frozenset(
    {ARCH, OS, INSTANCE_TYPE, WINDOWS_BUILD, ZONE, REGION, ZONE_ID, CAPACITY_TYPE}
    | {NODE_CLASS, NITRO_SANDBOX, PLACEMENT_GROUP}
    | {INSTANCE + attribute for attribute in _INSTANCE_ATTRIBUTES}
    | set(OF_RESERVATION)
    | SYNONYMS.keys()
)
WELL_KNOWN = DERIVED | {TENANCY, PLACEMENT_PARTITION}


def with_synonyms(labels: dict[str, str]) -> dict[str, str]:
    return labels | {synonym: labels[key] for synonym, key in SYNONYMS.items() if key in labels}


def protects(annotation: str) -> bool:
    """A misspelt "true" protects too: keeping a node costs less than losing a pod."""
    return annotation.lower() not in ("", "false")


def in_domain(key: str, *domains: str) -> bool:
    prefix = key.rpartition("/")[0]
    return any(prefix == domain or prefix.endswith("." + domain) for domain in domains)
