"""The schema of the KubeletConfiguration fields that Joiner passes on to an AL2023 node without planning for them.

A kubelet that cannot decode its configuration does not start, so each field's type is checked. Fields that would change
allocatable without the planner knowing, or interfere with registration, are left out.
"""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, StrictBool, StrictInt, create_model

from joiner.manifests.schema.base import Quantity, Schema, Text, matching
from joiner.manifests.schema.kubelet import VALIDATED_FIELDS, EvictionThresholds

GoDuration = Annotated[
    Text, matching(r"[-+]?(?:0|(?:[0-9]*\.?[0-9]+(?:ns|us|µs|ms|s|m|h))+)", "a duration such as 30s or 1m30s")
]


def _block(name: str, fields: dict[str, Any]) -> Any:
    """Returns the schema of a mapping with these optional fields, given by their names in YAML."""
    definitions: dict[str, Any] = {
        f"field_{key}": (
            kind | None,
            Field(None, alias=key, description=f"The kubelet's {key}, which is passed on to the node."),
        )
        for key, kind in fields.items()
    }
    return create_model(name, __base__=Schema, **definitions)


def _all_of(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


_LOG_OPTIONS = _block("LogOptions", {"splitStream": StrictBool, "infoBufferSize": Quantity})
_FIELDS = {
    **_all_of(
        StrictBool,
        """cgroupsPerQOS enableContentionProfiling enableControllerAttachDetach enableDebugFlagsHandler
        enableDebuggingHandlers enableProfilingHandler enableServer enableSystemLogHandler enableSystemLogQuery
        failCgroupV1 failSwapOn kernelMemcgNotification localStorageCapacityIsolation makeIPTablesUtilChains
        mergeDefaultEvictionSettings protectKernelDefaults rotateCertificates seccompDefault serializeImagePulls
        serverTLSBootstrap singleProcessOOMKill""",
    ),
    **_all_of(
        StrictInt,
        """containerLogMaxFiles containerLogMaxWorkers eventBurst eventRecordQPS healthzPort kubeAPIBurst kubeAPIQPS
        maxOpenFiles maxParallelImagePulls nodeLeaseDurationSeconds nodeStatusMaxImages oomScoreAdj podPidsLimit port
        readOnlyPort registryBurst registryPullQPS""",
    ),
    **_all_of(
        GoDuration,
        """containerLogMonitorInterval cpuCFSQuotaPeriod cpuManagerReconcilePeriod evictionPressureTransitionPeriod
        fileCheckFrequency httpCheckFrequency imageMaximumGCAge imageMinimumGCAge nodeStatusReportFrequency
        nodeStatusUpdateFrequency runtimeRequestTimeout shutdownGracePeriod shutdownGracePeriodCriticalPods
        streamingConnectionIdleTimeout syncFrequency volumeStatsAggPeriod""",
    ),
    **_all_of(
        Text,
        """address cgroupDriver cgroupRoot clusterDomain configMapAndSecretChangeDetectionStrategy containerLogMaxSize
        containerRuntimeEndpoint contentType cpuManagerPolicy hairpinMode healthzBindAddress
        imagePullCredentialsVerificationPolicy imageServiceEndpoint kubeReservedCgroup kubeletCgroups
        memoryManagerPolicy podLogsDir resolvConf showHiddenMetricsForVersion staticPodPath systemCgroups
        systemReservedCgroup tlsMinVersion topologyManagerPolicy topologyManagerScope volumePluginDir""",
    ),
    **_all_of(
        list[Text], "allowedUnsafeSysctls enforceNodeAllocatable preloadedImagesVerificationAllowlist tlsCipherSuites"
    ),
    **_all_of(dict[Text, Text], "cpuManagerPolicyOptions qosReserved topologyManagerPolicyOptions"),
    "evictionMinimumReclaim": EvictionThresholds,
    "featureGates": dict[Text, StrictBool],
    "memoryThrottlingFactor": Annotated[float, Field(strict=True)],
    "authentication": _block(
        "Authentication",
        {
            "x509": _block("X509", {"clientCAFile": Text}),
            "webhook": _block("AuthenticationWebhook", {"enabled": StrictBool, "cacheTTL": GoDuration}),
            "anonymous": _block("Anonymous", {"enabled": StrictBool}),
        },
    ),
    "authorization": _block(
        "Authorization",
        {"mode": Text, "webhook": _block("Webhook", _all_of(GoDuration, "cacheAuthorizedTTL cacheUnauthorizedTTL"))},
    ),
    "crashLoopBackOff": _block("CrashLoopBackOff", {"maxContainerRestartPeriod": GoDuration}),
    "logging": _block(
        "Logging",
        {
            "format": Text,
            "flushFrequency": Any,  # a duration, or a number of nanoseconds
            "verbosity": StrictInt,
            "vmodule": list[_block("LogModule", {"filePattern": Text, "verbosity": StrictInt})],  # type: ignore[misc]
            "options": _block("LogFormats", {"text": _LOG_OPTIONS, "json": _LOG_OPTIONS}),
        },
    ),
    "memorySwap": _block("MemorySwap", {"swapBehavior": Text}),
    "reservedMemory": list[_block("Reserved", {"numaNode": StrictInt, "limits": dict[Text, Quantity]})],  # type: ignore[misc]
    "shutdownGracePeriodByPodPriority": list[  # type: ignore[misc]
        _block("ShutdownPeriod", _all_of(StrictInt, "priority shutdownGracePeriodSeconds"))
    ],
    "tracing": _block("Tracing", {"endpoint": Text, "samplingRatePerMillion": StrictInt}),
    "userNamespaces": _block("UserNamespaces", {"idsPerPod": StrictInt}),
}


class PassedThrough(_block("PassedThroughFields", _FIELDS)):  # type: ignore[misc]
    """The passed-through fields of a kubelet block. Its other fields are checked by `Kubelet`."""

    model_config = ConfigDict(extra="ignore")


PASSED_THROUGH_FIELDS = frozenset(_FIELDS)
# The fields that a misspelling in the kubelet config of a NodeConfig, in user data, is compared with.
NODE_CONFIG_KUBELET_FIELDS = VALIDATED_FIELDS | PASSED_THROUGH_FIELDS | {"registerWithTaints", "reservedSystemCPUs"}
