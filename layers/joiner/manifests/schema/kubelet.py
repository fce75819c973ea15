"""The kubelet block of an EC2NodeClass."""

import ipaddress
import re
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StrictBool, StrictInt

from joiner.manifests.findings import quoted
from joiner.manifests.schema.base import Duration, Natural, Quantity, Schema, Text, parsed_by
from joiner.model.k8s.quantities import parse_thousandths

# Further KubeletConfiguration fields, which AL2023 passes on. Those that would change allocatable behind the
# planner's back, or undo registration, are not here.
PASSED_THROUGH = frozenset(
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


def _threshold(text: str) -> None:
    if not text.endswith("%"):
        parse_thousandths(text)
    elif not re.fullmatch(r"100(?:\.0+)?%|[0-9]{1,2}(?:\.[0-9]{1,6})?%", text):
        raise ValueError(f"{quoted(text)} is not a percentage from 0% to 100%")


Signal = Literal[
    "memory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "pid.available",
]
Reserved = dict[Literal["cpu", "memory", "ephemeral-storage", "pid"], Quantity]
Thresholds = dict[Signal, Annotated[Text, parsed_by(_threshold)]]
Percent = Annotated[StrictInt, Field(ge=0, le=100)]


class Kubelet(Schema):
    model_config = ConfigDict(extra="allow")  # `rules` checks the other fields against PASSED_THROUGH

    cluster_dns: list[Annotated[Text, parsed_by(ipaddress.ip_address)]] = Field(default=[], alias="clusterDNS")
    max_pods: Natural | None = None
    pods_per_core: Natural | None = None
    system_reserved: Reserved = {}
    kube_reserved: Reserved = {}
    eviction_hard: Thresholds = {}
    eviction_soft: Thresholds = {}
    eviction_soft_grace_period: dict[Signal, Duration] = {}
    eviction_max_pod_grace_period: Natural | None = None
    image_gc_high: Percent | None = Field(default=None, alias="imageGCHighThresholdPercent")
    image_gc_low: Percent | None = Field(default=None, alias="imageGCLowThresholdPercent")
    cpu_cfs_quota: StrictBool | None = Field(default=None, alias="cpuCFSQuota")


CHECKED = frozenset(field.alias or name for name, field in Kubelet.model_fields.items())
FIELDS = CHECKED | PASSED_THROUGH | {"registerWithTaints", "reservedSystemCPUs"}
