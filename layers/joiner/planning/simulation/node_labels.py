"""The labels that a plan's nodes could have. A new node's depend on the offering that EC2 picks."""

from dataclasses import dataclass, field

from joiner.model.ec2.catalog import Offering
from joiner.model.k8s import labels
from joiner.model.k8s.taints import Taint
from joiner.model.node_template import READY_LABELS
from joiner.model.plan import NewNode
from joiner.model.snapshot import Snapshot

Labels = dict[str, str]
_NOT_YET_NAMED = {labels.HOSTNAME: "(unknown)", labels.NODE_NAME_FIELD: "(unknown)"}


@dataclass(frozen=True, eq=False)
class SimulatedNode:
    """An existing or a planned node, as a simulation of the scheduler sees it."""

    name: str
    possible_labels: list[Labels]  # one set for an existing node, and one for each offering of a new node
    taints: tuple[Taint, ...]
    is_new: bool = False
    _values: dict[str, set[str | None]] = field(default_factory=dict)

    def values(self, key: str) -> set[str | None]:
        """Returns the values that this label could have. None means that the node could lack the label."""
        if key not in self._values:
            if self.is_new and key == labels.HOSTNAME:  # new nodes share their label sets, but not their hostname
                self._values[key] = {self.name}
            else:
                self._values[key] = {node_labels.get(key) for node_labels in self.possible_labels}
        return self._values[key]


class PossibleLabels:
    """Predicts and caches the labels that a planned node will have once it is ready."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._by_offering: dict[tuple[object, ...], Labels] = {}
        self._by_offerings: dict[tuple[object, ...], list[Labels]] = {}
        self._offerings_in_use: list[tuple[Offering, ...]] = []

    def of(self, node: NewNode, offering: Offering) -> Labels:
        """Returns the node's labels if EC2 picks this offering."""
        key = (node.pool, *node.chosen_labels.items(), offering)
        if key not in self._by_offering:
            instance_type = self._snapshot.catalog.types[offering.instance_type]
            predicted = self._snapshot.node_templates[node.pool].node_labels(
                node.chosen_labels, instance_type, offering
            )
            self._by_offering[key] = predicted | READY_LABELS | _NOT_YET_NAMED
        return self._by_offering[key]

    def all_of(self, node: NewNode) -> list[Labels]:
        """Returns the node's labels for each of its offerings."""
        # Alike nodes of a plan share one tuple of offerings, and its id is much quicker to hash than its content.
        key = (node.pool, *node.chosen_labels.items(), id(node.offerings))
        if key not in self._by_offerings:
            self._by_offerings[key] = [self.of(node, offering) for offering in node.offerings]
            self._offerings_in_use.append(node.offerings)  # so that no other tuple can be given this id
        return self._by_offerings[key]
