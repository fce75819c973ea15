"""The schema of an EC2NodeClass's kubelet block."""

import ipaddress
import re
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StrictBool, StrictInt

from joiner.manifests.findings import quoted
from joiner.manifests.schema.base import Duration, NonNegativeInt, Quantity, Schema, Text, parsed_by
from joiner.model.k8s.quantities import parse_thousandths

# The other KubeletConfiguration fields that the block may have, which go to an AL2023 node unchecked. Fields that
# would change allocatable without the planner knowing, or interfere with registration, are left out.
PASSED_THROUGH_FIELDS = frozenset(
    """
    address allowedUnsafeSysctls authentication authorization cgroupDriver cgroupRoot cgroupsPerQOS clusterDomain
    configMapAndSecretChangeDetectionStrategy containerLogMaxFiles containerLogMaxSize containerLogMaxWorkers
    containerLogMonitorInterval containerRuntimeEndpoint contentType cpuCFSQuotaPeriod cpuManagerPolicy
    cpuManagerPolicyOptions cpuManagerReconcilePeriod crashLoopBackOff enableContentionProfiling
    enableControllerAttachDetach enableDebugFlagsHandler enableDebuggingHandlers enableProfilingHandler enableServer
    enableSystemLogHandler enableSystemLogQuery enforceNodeAllocatable eventBurst eventRecordQPS evictionMinimumReclaim
    evictionPressureTransitionPeriod failCgroupV1 failSwapOn featureGates fileCheckFrequency hairpinMode
    healthzBindAddress healthzPort httpCheckFrequency imageMaximumGCAge imageMinimumGCAge
    imagePullCredentialsVerificationPolicy imageServiceEndpoint kernelMemcgNotification kubeAPIBurst kubeAPIQPS
    kubeReservedCgroup kubeletCgroups localStorageCapacityIsolation logging makeIPTablesUtilChains maxOpenFiles
    maxParallelImagePulls memoryManagerPolicy memorySwap memoryThrottlingFactor mergeDefaultEvictionSettings
    nodeLeaseDurationSeconds nodeStatusMaxImages nodeStatusReportFrequency nodeStatusUpdateFrequency oomScoreAdj
    podLogsDir podPidsLimit port preloadedImagesVerificationAllowlist protectKernelDefaults qosReserved readOnlyPort
    registryBurst registryPullQPS reservedMemory resolvConf rotateCertificates runtimeRequestTimeout seccompDefault
    serializeImagePulls serverTLSBootstrap showHiddenMetricsForVersion shutdownGracePeriod
    shutdownGracePeriodByPodPriority shutdownGracePeriodCriticalPods singleProcessOOMKill staticPodPath
    streamingConnectionIdleTimeout syncFrequency systemCgroups systemReservedCgroup tlsCipherSuites tlsMinVersion
    topologyManagerPolicy topologyManagerPolicyOptions topologyManagerScope tracing userNamespaces volumePluginDir
    volumeStatsAggPeriod
    """.split()  # noqa: SIM905 - a list of this length reads better as words
)


def _check_eviction_threshold(text: str) -> None:
    """Raises ValueError unless the text is a quantity or a percentage."""
    if not text.endswith("%"):
        parse_thousandths(text)
    elif not re.fullmatch(r"100(?:\.0+)?%|[0-9]{1,2}(?:\.[0-9]{1,6})?%", text):
        raise ValueError(f"{quoted(text)} is not a percentage from 0% to 100%")


EvictionSignal = Literal[
    "memory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "pid.available",
]
ReservedResources = dict[Literal["cpu", "memory", "ephemeral-storage", "pid"], Quantity]
EvictionThresholds = dict[EvictionSignal, Annotated[Text, parsed_by(_check_eviction_threshold)]]
Percent = Annotated[StrictInt, Field(ge=0, le=100)]


class Kubelet(Schema):
    """The kubelet settings that Joiner validates. The block may also have any of PASSED_THROUGH_FIELDS."""

    model_config = ConfigDict(extra="allow")  # `cross_field_checks` checks the names of the extra fields

    cluster_dns: list[Annotated[Text, parsed_by(ipaddress.ip_address)]] = Field(default=[], alias="clusterDNS")
    max_pods: NonNegativeInt | None = None
    pods_per_core: NonNegativeInt | None = None
    system_reserved: ReservedResources = {}
    kube_reserved: ReservedResources = {}
    eviction_hard: EvictionThresholds = {}
    eviction_soft: EvictionThresholds = {}
    eviction_soft_grace_period: dict[EvictionSignal, Duration] = {}
    eviction_max_pod_grace_period: NonNegativeInt | None = None
    image_gc_high: Percent | None = Field(default=None, alias="imageGCHighThresholdPercent")
    image_gc_low: Percent | None = Field(default=None, alias="imageGCLowThresholdPercent")
    cpu_cfs_quota: StrictBool | None = Field(default=None, alias="cpuCFSQuota")


VALIDATED_FIELDS = frozenset(field.alias or name for name, field in Kubelet.model_fields.items())
# The fields that a misspelling in the kubelet config of a NodeConfig, in user data, is compared with.
NODE_CONFIG_KUBELET_FIELDS = VALIDATED_FIELDS | PASSED_THROUGH_FIELDS | {"registerWithTaints", "reservedSystemCPUs"}
