"""Finding the pod selectors that match a pod, without trying every selector in the cluster."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from joiner.model.k8s.topology import Namespaces, PodSelector

Label = tuple[str, str]  # a key and its value


class SelectorIndex:
    """Pod selectors, indexed by a label that each requires.

    Most workloads select their own pods, so trying every selector on every workload would take quadratic time.
    """

    def __init__(self, selectors: Iterable[PodSelector], namespaces: Namespaces) -> None:
        self._namespaces = namespaces
        distinct = list(dict.fromkeys(selectors))
        users: dict[Label, int] = defaultdict(int)
        for selector in distinct:
            for choices in required_labels(selector):
                for label in choices:
                    users[label] += 1

        self._by_label: dict[Label, list[PodSelector]] = defaultdict(list)
        self._unindexed: list[PodSelector] = []
        for selector in distinct:
            if required := required_labels(selector):
                # Many selectors can share a label such as component=server, so the rarest one is used.
                for label in min(required, key=lambda choices: sum(users[label] for label in choices)):
                    self._by_label[label].append(selector)
            else:
                self._unindexed.append(selector)
        self._covering: dict[tuple[str, Label | None], list[PodSelector]] = {}

    def matching(self, namespace: str, labels: Mapping[str, str]) -> list[PodSelector]:
        """Returns the selectors that match a pod in this namespace and with these labels."""
        candidates = list(self._candidates(namespace, None))
        for label in labels.items():
            if label in self._by_label:
                candidates += self._candidates(namespace, label)
        return [selector for selector in candidates if selector.matches(namespace, labels, self._namespaces)]

    def _candidates(self, namespace: str, label: Label | None) -> list[PodSelector]:
        """Returns the selectors that cover the namespace, of those under this label or, for None, under no label."""
        if (namespace, label) not in self._covering:
            selectors = self._unindexed if label is None else self._by_label[label]
            self._covering[namespace, label] = [
                selector for selector in selectors if selector.covers_namespace(namespace, self._namespaces)
            ]
        return self._covering[namespace, label]


def required_labels(selector: PodSelector) -> list[set[Label]]:
    """Returns a set of labels for each of the selector's In requirements. A selected pod has one label of each set."""
    return [
        {(requirement.key, value) for value in requirement.values}
        for requirement in selector.labels or ()
        if requirement.operator == "In"
    ]
