"""The pools and node classes that are read from the cluster, each in its last good version."""

from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.config.cluster import Config
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool

INVALID = "ValidationFailed"
NO_CLASS = "NodeClassNotFound"
IN_FILES = "DefinedInFiles"
ROLE_NOT_ALLOWED = "RoleNotAllowed"

Content = TypeVar("Content", NodePool, NodeClass)


class Fault(Struct, frozen=True):
    reason: str  # as in a status condition
    message: str


class LiveObject(Struct, Generic[Content], frozen=True, omit_defaults=True):
    uid: str
    generation: int  # the newest that has been judged
    digest: str  # of all that the judgement depended on
    definition: str  # the uid of its CustomResourceDefinition, to tell its own deletion from that one's
    good: Content | None = None
    user_data: str = ""  # of a class's good version
    fault: Fault | None = None  # of that generation
    warnings: str = ""


class LivePools(Struct, frozen=True):
    pools: dict[str, LiveObject[NodePool]] = {}
    classes: dict[str, LiveObject[NodeClass]] = {}
    is_served: bool = True  # whether the cluster had the NodePool definition
    format: int = 1

    def over(self, files: Config) -> Config:
        """A name that the files have is the files'."""
        good = {name: each for name, each in self.classes.items() if name not in files.classes}
        classes = {name: each.good for name, each in good.items() if each.good} | files.classes
        taken = {pool.name for pool in files.pools}
        own = (each.good for name, each in sorted(self.pools.items()) if each.good and name not in taken)
        pools = (*files.pools, *(pool for pool in own if pool.node_class in classes))
        user_data = {name: each.user_data for name, each in good.items() if each.user_data} | files.user_data
        used = files.classes.keys() | {pool.node_class for pool in pools}
        return replace(files, pools=pools, classes={name: classes[name] for name in sorted(used)}, user_data=user_data)

    def may_have(self, pool: str) -> bool:
        return pool in self.pools or not self.is_served
