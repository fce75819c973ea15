"""What a deploy and a destroy need that CloudFormation cannot do: applying RBAC and CRDs, and releasing the nodes."""

import importlib.resources

import yaml
from msgspec.structs import replace

from joiner.aws.clients import AwsError, Json
from joiner.kube import karpenter, namespace_rbac
from joiner.kube.api import KubeApi
from joiner.kube.transport import KubeError
from joiner.model.records.node_claims import NodeClaim
from joiner.model.records.pauses import EVERY_POOL
from joiner.state import lease
from joiner.workflows.disruption.release import release_nodes
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import HEARTBEATS

_ACCESS_SECONDS = 90  # how long to retry, as a new EKS access entry takes some seconds to work
_RETRY_SECONDS = 5
READ_VERBS = ("get", "list", "watch")
_BIND_RBAC = "rbac_bind.yaml"
_PAUSE_SECONDS = 600  # longer than any invocation that is still running


class NodesRemainError(Exception):
    """A stack in shadow mode is being deleted, and may not release the nodes that it launched while it was active."""


def rbac_yaml(binds_pods: bool = False, only_reads: bool = False) -> str:
    """Returns the ClusterRoles and bindings that the Lambdas need. Shadow mode `only_reads`.

    The roles have the same names either way, so that applying one set replaces the other.
    """
    text = "---\n".join(map(_packaged, ["rbac.yaml", _BIND_RBAC] if binds_pods else ["rbac.yaml"]))
    if not only_reads:
        return text
    documents = list(yaml.safe_load_all(text))
    for role in (document for document in documents if document["kind"] == "ClusterRole"):
        rules = [rule | {"verbs": [verb for verb in rule["verbs"] if verb in READ_VERBS]} for rule in role["rules"]]
        role["rules"] = [rule for rule in rules if rule["verbs"]]
    return yaml.safe_dump_all(documents, sort_keys=False, default_flow_style=None)


def apply_right_to_bind(kube: KubeApi, binds_pods: bool) -> None:
    """Grants the right to bind pods, or takes it away."""
    for document in yaml.safe_load_all(_packaged(_BIND_RBAC)):
        if binds_pods:
            kube.apply_rbac(document)
        else:
            kube.delete_rbac(document)


def install(
    runtime: Runtime, applies_rbac: bool, adds_definitions: bool, rules: dict[str, list[Json]], binds_pods: bool = False
) -> None:
    """Prepares the account and the cluster. Shadow mode touches neither, and the cluster needs `applies_rbac`.

    `adds_definitions` creates Karpenter's CRDs where they are missing. `rules` are for a Role in each namespace.
    """
    if runtime.settings.shadow:
        return
    _create_spot_role(runtime)
    if not applies_rbac:
        return
    give_up_at = runtime.clock.now() + _ACCESS_SECONDS
    while True:
        try:
            _apply_to_cluster(runtime, adds_definitions, rules)
            apply_right_to_bind(runtime.kube, binds_pods)
            return
        except KubeError:
            if runtime.clock.now() >= give_up_at:
                raise
            runtime.clock.sleep(_RETRY_SECONDS)


def send_first_heartbeats(runtime: Runtime) -> None:
    """Gives each alarm on missing data a data point, as it would otherwise go off before a new stack's first pass."""
    for metric in HEARTBEATS.values():
        runtime.telemetry.gauge(metric, 0)


def remove(runtime: Runtime) -> None:
    """Pauses voluntary disruption for a while, and releases the nodes.

    A rollback can call this while Joiner stays, so it does nothing that a running Joiner would not put right.
    """
    if runtime.settings.shadow:
        if claims := runtime.table.find(NodeClaim):
            raise NodesRemainError(
                f"Joiner has {len(claims)} node(s), and in shadow mode may not take its finalizer off them. "
                "Deploy with mode: active, and then destroy the stack"
            )
        return
    try:
        pauses = runtime.table.pauses()
        now = runtime.clock.now()
        runtime.table.save(replace(pauses, scopes={EVERY_POOL: now + _PAUSE_SECONDS} | pauses.active(now)))
        lease.revoke(runtime.dynamodb_table)
    except AwsError as error:
        runtime.telemetry.warning("Not paused first", error=str(error))
    try:
        release_nodes(runtime)
    except AwsError as error:
        if error.code != "ResourceNotFoundException":  # the EKS cluster was deleted first
            raise


def _create_spot_role(runtime: Runtime) -> None:
    """Creates the account's service-linked role for spot, which no stack owns.

    If IAM is out of reach, the first spot launch creates the role.
    """
    try:
        runtime.aws.call("iam", "create_service_linked_role", AWSServiceName="spot.amazonaws.com")
    except AwsError as error:
        if error.code != "InvalidInput":  # the role exists already
            runtime.telemetry.warning("Spot service-linked role not created", error=str(error))


def _apply_to_cluster(runtime: Runtime, adds_definitions: bool, rules: dict[str, list[Json]]) -> None:
    for document in yaml.safe_load_all(rbac_yaml()):
        runtime.kube.apply_rbac(document)
    if adds_definitions:
        _apply_definitions(runtime)
    if missing_namespaces := namespace_rbac.apply(runtime.transport, rules):
        runtime.telemetry.warning("No Role made in namespaces that do not exist", namespaces=missing_namespaces)


def _apply_definitions(runtime: Runtime) -> None:
    """Creates the CRDs that are missing, and updates those that Joiner generated. Karpenter's own are left alone."""
    from joiner.manifests import crds  # imported late, as it loads pydantic

    for definition in crds.definitions():
        path = f"{karpenter.DEFINITIONS}/{definition['metadata']['name']}"
        existing = karpenter.get(runtime.transport, path)
        if existing is None:
            runtime.kube.create_if_absent(karpenter.DEFINITIONS, definition)
        elif _is_generated(existing, crds.GENERATED_LABEL):
            runtime.transport.request("PATCH", path, {"spec": definition["spec"]})


def _is_generated(definition: Json, label: str) -> bool:
    """Whether a CRD is still Joiner's. One that Karpenter's chart has been applied over keeps the label."""
    metadata = definition["metadata"]
    return label in metadata.get("labels", {}) and "controller-gen.kubebuilder.io/version" not in metadata.get(
        "annotations", {}
    )


def _packaged(name: str) -> str:
    return (importlib.resources.files("joiner.kube") / name).read_text()
