"""Reports the Kubernetes objects that Joiner does not read. One that would have pods gets a warning."""

from collections import Counter

from joiner.manifests import tree
from joiner.manifests.findings import Findings
from joiner.manifests.tree import Map, Seq

# Kinds that have pods, and need not show a pod template.
_WORKLOAD_KINDS = frozenset(
    """
    HelmRelease Application ApplicationSet SparkApplication ScheduledSparkApplication FlinkDeployment Workflow
    CronWorkflow PipelineRun TaskRun InferenceService Prometheus Alertmanager Elasticsearch Kafka KafkaNodePool
    VirtualMachine RunnerDeployment
    """.split()  # noqa: SIM905 - a list of this length reads better as words
)
# Such kinds whose names other API groups use too.
_GROUPED_WORKLOAD_KINDS = ("Cluster.postgresql.cnpg.io", "Kustomization.kustomize.toolkit.fluxcd.io")
# A kind that has one of these names is reported with its API group, so that it is not taken for the well-known kind.
_AMBIGUOUS_NAMES = ("Cluster", "Kustomization", "Job", "StatefulSet", "DaemonSet", "Deployment", "Service")
# Kinds that show a pod template and have no pods, by the end of their name.
_NOT_WORKLOADS = ("Policy", "Revision", "Template", "Constraint", "Definition")


def report(documents: list[Map], findings: Findings) -> None:
    """Adds a warning for each kind of workload, and one note that counts the other documents by kind."""
    workloads = [document for document in documents if _has_pods(document)]
    for kind, count in Counter(map(_distinct_kind, workloads)).items():
        first = next(document for document in workloads if _distinct_kind(document) == kind)
        fix = "to plan them, give them as an apps/v1 Deployment"
        findings.warning(first.place_of("kind"), f"the pods of {count} {kind} are left out of plans; {fix}")
    if others := [document for document in documents if not _has_pods(document)]:
        counts = Counter(document["kind"] for document in others)
        summary = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
        findings.note(others[0].place, f"skipped, as Joiner does not read them: {summary}")


def _distinct_kind(document: Map) -> str:
    kind, group = document.text("kind"), document.text("apiVersion").rpartition("/")[0]
    return f"{kind}.{group}" if group and kind in _AMBIGUOUS_NAMES else kind


def _has_pods(document: Map) -> bool:
    kind = document["kind"]
    if kind.endswith(_NOT_WORKLOADS):
        return False
    if kind in _WORKLOAD_KINDS or _distinct_kind(document) in _GROUPED_WORKLOAD_KINDS:
        return True
    return any(key == "containers" and isinstance(value, Seq) for _, key, value in tree.walk(document.at("spec")))
