"""The construct that wires the others together."""

import os
import sys
from functools import cache
from pathlib import Path

from aws_cdk import CfnOutput
from constructs import Construct

from joiner.manifests import reader
from joiner.model.cluster import Config
from joiner_cdk import permissions
from joiner_cdk.alarms import Alarms
from joiner_cdk.functions import Functions
from joiner_cdk.identity import NodeIdentity, admit_functions
from joiner_cdk.routing import Bus, Routing
from joiner_cdk.storage import Storage
from joiner_cdk.windows import Windows
from joiner_local import bundled_types


class Joiner(Construct):
    """Joiner for one EKS cluster. `path` is a folder with its Cluster document and Karpenter manifests.

    Raises `InvalidInputError` where `joiner validate` would refuse the folder.
    """

    def __init__(self, scope: Construct, id: str, *, path: str | os.PathLike[str]) -> None:
        super().__init__(scope, id)
        config = read_folder(Path(path))
        storage = Storage(self, "Storage", config)
        bus = Bus(self, "Bus")
        nodes = NodeIdentity(self, "Nodes", config)
        functions = Functions(self, "Functions", config.cluster, storage, bus.bus, nodes.profile_prefix)
        Routing(self, "Routing", config.cluster, bus.bus, functions.by_name)
        Windows(self, "Windows", config, bus.bus)
        Alarms(self, "Alarms", config.cluster.name)
        admit_functions(functions, config.cluster.name)
        permissions.grant(functions, config, storage, bus.bus, nodes.role_arns)
        CfnOutput(self, "Table", value=storage.table.table_name)
        CfnOutput(self, "EventBus", value=bus.bus.event_bus_name)


@cache
def read_folder(folder: Path) -> Config:
    manifests = reader.read([str(folder)], bundled_types.types(), cluster_name=folder.resolve().name)
    for finding in manifests.findings:
        print(finding, file=sys.stderr)
    return manifests.config
