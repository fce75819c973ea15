"""The public `Joiner` construct, which wires the other constructs together."""

import hashlib
import json
import os
import sys
from functools import cache
from pathlib import Path

from aws_cdk import CfnOutput, CustomResource, Tags, aws_eks, aws_events, aws_iam
from constructs import Construct

from joiner.kube import namespace_rbac
from joiner.manifests import crds, reader
from joiner.model.config.cluster import Cluster, Config
from joiner.workflows.setup import rbac_yaml
from joiner_cdk import permissions
from joiner_cdk.alarms import Alarms
from joiner_cdk.dashboard import Dashboard
from joiner_cdk.functions import Functions
from joiner_cdk.identity import NodeIdentity, add_function_access_entries
from joiner_cdk.network import PrivateNetwork
from joiner_cdk.routing import Bus, Routing
from joiner_cdk.storage import Storage
from joiner_cdk.windows import Windows
from joiner_local import bundled_types


class Joiner(Construct):
    """Joiner for one EKS cluster. `path` is a folder with its Cluster document and Karpenter manifests.

    Raises `InvalidInputError` if `joiner validate` would refuse the folder.
    """

    def __init__(self, scope: Construct, id: str, *, path: str | os.PathLike[str]) -> None:
        super().__init__(scope, id)
        config = read_folder(Path(path))
        cluster = config.cluster
        deployment = cluster.deployment
        if deployment.permissions_boundary:
            boundary = aws_iam.ManagedPolicy.from_managed_policy_arn(self, "Boundary", deployment.permissions_boundary)
            aws_iam.PermissionsBoundary.of(self).apply(boundary)
        for key, value in deployment.tags.items():
            Tags.of(self).add(key, value)

        storage = Storage(self, "Storage", config)
        bus = Bus(self, "Bus")
        nodes = NodeIdentity(self, "Nodes", config)
        functions = Functions(self, "Functions", cluster, storage, bus.bus, nodes.profile_prefix)
        networks = (
            [PrivateNetwork(self, "Network", deployment.network, deployment.otlp, functions.by_name)]
            if deployment.network
            else []
        )
        routing = Routing(self, "Routing", cluster, bus.bus, functions.by_name, functions.dead_letters)
        windows = Windows(self, "Windows", config, bus.bus)
        alarms = Alarms(self, "Alarms", cluster, functions.dead_letters)
        Dashboard(self, "Dashboard", config, alarms.all)
        add_function_access_entries(functions, cluster)
        permissions.grant(functions, config, storage, bus.bus, nodes.role_arns)
        functions.attach_policies_to_existing_roles()
        functions.publish_settings(
            bus_arn=bus.bus.event_bus_arn,
            archive_arn=bus.archive.archive_arn,
            replay_rule_arn=routing.rules["Replay"].rule_arn,
        )
        setup = CustomResource(
            self,
            "Setup",
            service_token=functions.by_name["setup"].function_arn,
            properties=_setup_properties(cluster, storage.config.asset_hash),
        )
        # The construct's service_timeout argument would write the number as a string.
        setup.node.default_child.add_property_override("ServiceTimeout", 900)
        # Setup needs its access entry and its network to reach the cluster.
        access_entries = [child for child in functions.node.children if isinstance(child, aws_eks.CfnAccessEntry)]
        setup.node.add_dependency(*access_entries, *networks)
        # No rule or schedule may invoke a function before setup has run, or while setup cleans up on deletion.
        event_rules = [child for child in routing.node.children if isinstance(child, aws_events.Rule)]
        for trigger in (*event_rules, windows):
            (trigger.node.default_child or trigger).node.add_dependency(setup)
        # Some alarms go off on missing data, so none may exist before the first tick or after the last.
        alarms.node.add_dependency(routing.tick)
        CfnOutput(self, "Table", value=storage.table.table_name)
        CfnOutput(self, "EventBus", value=bus.bus.event_bus_name)


@cache
def read_folder(folder: Path) -> Config:
    """Returns the configuration in a cluster's folder, and prints its warnings. The cache makes them print once."""
    manifests = reader.read([str(folder)], bundled_types.types(), cluster_name=folder.resolve().name)
    for finding in manifests.findings:
        print(finding, file=sys.stderr)
    return manifests.config


def _setup_properties(cluster: Cluster, config_hash: str) -> dict[str, str]:
    """Returns what setup is to apply. CloudFormation runs the function again whenever one of these changes."""
    properties = {"Cluster": cluster.name, "Rbac": ""}
    if cluster.shadow:
        return properties | {"Shadow": "true"}
    if cluster.deployment.applies_rbac:
        properties["Rbac"] = hashlib.sha256(rbac_yaml(cluster.binds_pods).encode()).hexdigest()
    if cluster.live_pools:  # each change checks the CRDs again, because uninstalling Karpenter can delete them
        properties["Crds"] = _crds_hash(config_hash)
    if rules := namespace_rbac.rules_by_namespace(cluster):  # and the Roles, as a namespace may not have existed
        properties |= {"Grants": json.dumps(rules), "Config": config_hash}
    if cluster.binds_pods:
        properties["Bind"] = "true"
    return properties


def _crds_hash(config_hash: str) -> str:
    """Returns a hash that changes with the configuration, and with the CRDs of a new version."""
    return hashlib.sha256((config_hash + crds.as_yaml()).encode()).hexdigest()
