"""The nodes of a plan, old and new, in every form that EC2's choice could give them."""

from dataclasses import dataclass, field

from joiner.model.ec2.catalog import Offering
from joiner.model.k8s import labels
from joiner.model.k8s.taints import Taint
from joiner.model.node_template import ONCE_READY
from joiner.model.plan import NewNode
from joiner.model.snapshot import Snapshot

Labels = dict[str, str]


@dataclass(frozen=True, eq=False)
class SimulatedNode:
    name: str
    forms: list[Labels]  # of a new node, one for each offering, all with the same stand-in for a hostname
    taints: tuple[Taint, ...]
    is_new: bool = False
    _values: dict[str, set[str | None]] = field(default_factory=dict)

    def values(self, key: str) -> set[str | None]:
        if key not in self._values:
            is_own = self.is_new and key == labels.HOSTNAME
            self._values[key] = {self.name} if is_own else {form.get(key) for form in self.forms}
        return self._values[key]


class PossibleLabels:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._known: dict[tuple[object, ...], Labels] = {}
        self._lists: dict[tuple[object, ...], tuple[list[Labels], object]] = {}

    def all_of(self, node: NewNode) -> list[Labels]:
        """A plan's alike nodes share one tuple of offerings, which is kept so that its id stays its own."""
        if (key := (node.pool, *node.chosen_labels.items(), id(node.offerings))) not in self._lists:
            self._lists[key] = [self.of(node, each) for each in node.offerings], node.offerings
        return self._lists[key][0]

    def of(self, node: NewNode, offering: Offering) -> Labels:
        if (key := (node.pool, *node.chosen_labels.items(), offering)) not in self._known:
            kind = self._snapshot.catalog.types[offering.instance_type]
            own = self._snapshot.node_templates[node.pool].node_labels(node.chosen_labels, kind, offering)
            self._known[key] = own | ONCE_READY | {labels.HOSTNAME: "(unknown)", labels.NODE_NAME_FIELD: "(unknown)"}
        return self._known[key]
