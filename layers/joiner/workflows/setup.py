"""What a deploy and a destroy do that CloudFormation cannot: roles, definitions, and letting nodes go."""

import importlib.resources

import yaml
from msgspec.structs import replace

from joiner.aws.clients import AwsError, Json
from joiner.kube import karpenter, namespace_rbac
from joiner.kube.transport import KubeError
from joiner.model.records.pauses import EVERY_POOL
from joiner.state import lease
from joiner.workflows.disruption.release import release_nodes
from joiner.workflows.runtime.runtime import Runtime

_ACCESS_SECONDS = 90  # a new access entry takes some seconds to work
_QUIET_SECONDS = 600  # longer than any invocation that is still running


def rbac_yaml() -> str:
    return (importlib.resources.files("joiner.kube") / "rbac.yaml").read_text()


def install(runtime: Runtime, applies_rbac: bool, adds_definitions: bool, rules: dict[str, list[Json]]) -> None:
    try:
        runtime.aws.call("iam", "create_service_linked_role", AWSServiceName="spot.amazonaws.com")
    except AwsError as error:
        # The account has one such role, which no stack owns. If IAM is out of reach, the first spot launch makes it.
        if error.code != "InvalidInput":
            runtime.telemetry.warning("Spot service-linked role not created", error=str(error))
    until = runtime.clock.now() + _ACCESS_SECONDS
    while applies_rbac:
        try:
            for document in yaml.safe_load_all(rbac_yaml()):
                runtime.kube.apply_rbac(document)
            for document in yaml.safe_load_all(karpenter.definitions_yaml()) if adds_definitions else ():
                runtime.kube.create_if_absent(karpenter.DEFINITIONS, document)
            if missing := namespace_rbac.apply(runtime.transport, rules):
                runtime.telemetry.warning("No Role made in namespaces that do not exist", namespaces=missing)
            return
        except KubeError:
            if runtime.clock.now() >= until:
                raise
            runtime.clock.sleep(5)


def remove(runtime: Runtime) -> None:
    """A rollback can call this while Joiner stays, so it does nothing that a running Joiner would not put right."""
    try:
        pauses, until = runtime.table.pauses(), runtime.clock.now() + _QUIET_SECONDS
        runtime.table.save(replace(pauses, scopes={EVERY_POOL: until} | pauses.active(runtime.clock.now())))
        lease.revoke(runtime.table)
    except AwsError as error:
        runtime.telemetry.warning("Not paused first", error=str(error))
    try:
        release_nodes(runtime)
    except AwsError as error:
        if error.code != "ResourceNotFoundException":  # the cluster has gone first
            raise
