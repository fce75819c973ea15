"""The nodes of a plan, old and new, in every form that EC2's choice could give them."""

from dataclasses import dataclass

from joiner.model import labels
from joiner.model.blueprint import ONCE_READY
from joiner.model.catalog import Offering
from joiner.model.plan import NewNode
from joiner.model.snapshot import Snapshot
from joiner.model.taints import Taint

Labels = dict[str, str]


@dataclass(frozen=True, eq=False)
class Site:
    name: str
    forms: list[Labels]  # of a new node, one for each offering, all with the same stand-in for a hostname
    taints: tuple[Taint, ...]
    is_new: bool = False

    def values(self, key: str) -> set[str | None]:
        return {self.name} if self.is_new and key == labels.HOSTNAME else {form.get(key) for form in self.forms}


class Forms:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._known: dict[tuple[object, ...], Labels] = {}

    def of(self, node: NewNode, offering: Offering) -> Labels:
        if (key := (node.pool, *node.chosen_labels.items(), offering)) not in self._known:
            kind = self._snapshot.catalog.types[offering.instance_type]
            own = self._snapshot.blueprints[node.pool].node_labels(
                node.chosen_labels, kind, offering.zone, offering.capacity_type
            )
            self._known[key] = own | ONCE_READY | {labels.HOSTNAME: "(unknown)", labels.NODE_NAME_FIELD: "(unknown)"}
        return self._known[key]
