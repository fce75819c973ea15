"""Live pools: the NodePools, EC2NodeClasses, NodeOverlays and CapacityBuffers that are read from the API server.

The last valid version of each is stored in the bucket, and stays in use while a later edit is invalid.
"""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from joiner.model.config.cluster import Config
from joiner.model.config.headroom import CapacityBuffer
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.config.pricing import Overlay

# The reasons for which an object is rejected, as its status conditions show them.
VALIDATION_FAILED = "ValidationFailed"
NODE_CLASS_NOT_FOUND = "NodeClassNotFound"
DEFINED_IN_FILES = "DefinedInFiles"
ROLE_NOT_ALLOWED = "RoleNotAllowed"
TOO_MANY = "TooMany"

Content = TypeVar("Content", NodePool, NodeClass, Overlay, CapacityBuffer)


class Fault(Struct, frozen=True):
    """Why a live object is not ready: the reason and message of a status condition."""

    reason: str
    message: str


class Refusal(Struct, frozen=True, rename="camel"):
    """A live object whose latest version is refused, as `joiner status` and pods' reasons show it."""

    kind: str
    name: str
    reason: str
    message: str
    uses_last_valid: bool  # whether an earlier version is in use

    def __str__(self) -> str:
        subject = "The last edit of " if self.uses_last_valid else ""
        return f"{subject}{self.kind} {self.name} is refused: {self.message}"


class LiveObject(Struct, Generic[Content], frozen=True, omit_defaults=True):
    """One live object: its last valid version, and the result of validating its latest."""

    uid: str
    generation: int  # the latest metadata.generation that has been validated
    digest: str  # of the inputs to that validation, so that an unchanged object is not validated again
    # The uid of its CustomResourceDefinition. Deleting a CRD deletes its objects, which must not be taken for a request
    # to remove their nodes.
    definition: str
    last_valid: Content | None = field(default=None, name="good")  # its last valid version, if it has had one
    user_data: str = ""  # of that version, for a node class
    fault: Fault | None = None  # why the latest generation was rejected
    warnings: str = ""


class LivePools(Struct, frozen=True):
    """All live objects, by name."""

    pools: dict[str, LiveObject[NodePool]] = {}
    classes: dict[str, LiveObject[NodeClass]] = {}
    is_served: bool = True  # whether the API server had the NodePool CRD
    format: int = 1
    overlays: dict[str, LiveObject[Overlay]] = {}
    buffers: dict[str, LiveObject[CapacityBuffer]] = {}  # by "namespace/name"

    def refusals(self) -> list[Refusal]:
        """Returns the objects whose latest version is refused."""
        by_kind: dict[str, Mapping[str, LiveObject[Any]]] = {
            "NodePool": self.pools,
            "EC2NodeClass": self.classes,
            "NodeOverlay": self.overlays,
            "CapacityBuffer": self.buffers,
        }
        return [
            Refusal(kind, name, live.fault.reason, live.fault.message, live.last_valid is not None)
            for kind, objects in by_kind.items()
            for name, live in sorted(objects.items())
            if live.fault
        ]

    def merged_with(self, files: Config) -> Config:
        """Returns the configuration from Joiner's files, with the valid live objects added.

        Where both have an object of the same name, the one in the files wins.
        """
        live_classes = {name: live for name, live in self.classes.items() if name not in files.classes}
        classes = {name: live.last_valid for name, live in live_classes.items() if live.last_valid} | files.classes
        user_data = {name: live.user_data for name, live in live_classes.items() if live.user_data} | files.user_data

        names_in_files = {pool.name for pool in files.pools}
        pools = list(files.pools)
        for name, live in sorted(self.pools.items()):
            if live.last_valid and name not in names_in_files and live.last_valid.node_class in classes:
                pools.append(live.last_valid)

        used_class_names = files.classes.keys() | {pool.node_class for pool in pools}
        used_classes = {name: classes[name] for name in sorted(used_class_names)}
        cluster = files.cluster
        if overlays := [live.last_valid for live in self.overlays.values() if live.last_valid]:
            in_order = sorted((*cluster.overlays, *overlays), key=lambda overlay: overlay.precedence, reverse=True)
            cluster = replace(cluster, overlays=tuple(in_order))
        if buffers := [live.last_valid for _, live in sorted(self.buffers.items()) if live.last_valid]:
            cluster = replace(cluster, buffers=(*cluster.buffers, *buffers))
        return replace(files, cluster=cluster, pools=tuple(pools), classes=used_classes, user_data=user_data)

    def may_have_pool(self, pool: str) -> bool:
        """Whether the cluster has a NodePool of this name, valid or not, or cannot say because the CRD is missing."""
        return pool in self.pools or not self.is_served
