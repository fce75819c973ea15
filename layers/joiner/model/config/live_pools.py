"""Live pools: the NodePools and EC2NodeClasses that are read from the API server, and not from Joiner's files.

The last valid version of each is stored in the bucket, and stays in use while a later edit is invalid.
"""

from typing import Generic, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from joiner.model.config.cluster import Config
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool

# The reasons for which an object is rejected, as its status conditions show them.
VALIDATION_FAILED = "ValidationFailed"
NODE_CLASS_NOT_FOUND = "NodeClassNotFound"
DEFINED_IN_FILES = "DefinedInFiles"
ROLE_NOT_ALLOWED = "RoleNotAllowed"

Content = TypeVar("Content", NodePool, NodeClass)


class Fault(Struct, frozen=True):
    """Why a NodePool or an EC2NodeClass is not ready: the reason and message of a status condition."""

    reason: str
    message: str


class LiveObject(Struct, Generic[Content], frozen=True, omit_defaults=True):
    """One live NodePool or EC2NodeClass: its last valid version, and the result of validating its latest."""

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
    """All live NodePools and EC2NodeClasses, by name."""

    pools: dict[str, LiveObject[NodePool]] = {}
    classes: dict[str, LiveObject[NodeClass]] = {}
    is_served: bool = True  # whether the API server had the NodePool CRD
    format: int = 1

    def merged_with(self, files: Config) -> Config:
        """Returns the configuration from Joiner's files, with the valid live pools and their node classes added.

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
        return replace(files, pools=tuple(pools), classes=used_classes, user_data=user_data)

    def may_have_pool(self, pool: str) -> bool:
        """Whether the cluster has a NodePool of this name, valid or not, or cannot say because the CRD is missing."""
        return pool in self.pools or not self.is_served
