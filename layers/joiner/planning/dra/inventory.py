"""Which devices each node has published, and which a new node of each instance type will have.

Those of a new node are what nodes of its type have published, or else the catalogue's prediction. What nodes publish is
stored, so that it outlasts the last of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from joiner.model.ec2.dra_devices import EFA_ATTRIBUTE, EFA_DRIVER, NVIDIA_DRIVER, PLUGIN_RESOURCES, predicted_devices
from joiner.model.k8s import labels
from joiner.model.k8s.devices import Device, PublishedDevice
from joiner.model.k8s.nodes import Node
from joiner.model.records.node_claims import ObservedDevices
from joiner.model.snapshot import Snapshot

ByDriver = dict[str, list[Device]]

_DAY_SECONDS = 86400
# A driver can be configured anew while no node runs. What is stored could then keep a pod from ever getting one.
_REMEMBER_SECONDS = 7 * _DAY_SECONDS
_MAX_RECORD_BYTES = 30_000


class Inventory:
    """The devices of the cluster's nodes, and those expected of new nodes."""

    def __init__(self, snapshot: Snapshot, published: Iterable[PublishedDevice]) -> None:
        self._snapshot = snapshot
        self._predicted = {
            name: found for name, details in snapshot.catalog.types.items() if (found := predicted_devices(details))
        }
        self.by_node: dict[str, list[PublishedDevice]] = defaultdict(list)
        for entry in published:
            self.by_node[entry.node].append(entry)
        self.observations = self._observations()

        self.by_type: dict[str, ByDriver] = {name: dict(by_driver) for name, by_driver in self._predicted.items()}
        for type_name, driver, devices in self._type_corrections():
            self.by_type.setdefault(type_name, {})[driver] = devices

        self.by_pool: dict[str, dict[str, ByDriver]] = defaultdict(dict)  # where a pool differs from `by_type`
        for pool, type_name, driver, devices in self._pool_differences():
            self.by_pool[pool].setdefault(type_name, dict(self.by_type.get(type_name, {})))[driver] = devices

    def distinct_devices(self) -> list[Device]:
        """Returns one of each kind of device that any node has or would have."""
        devices = [entry.device for entries in self.by_node.values() for entry in entries]
        for by_type in (self.by_type, *self.by_pool.values()):
            devices += [device for by_driver in by_type.values() for own in by_driver.values() for device in own]
        return list(dict.fromkeys(devices))

    def without_device_plugin(self) -> Iterator[tuple[str, str]]:
        """Yields each pool whose nodes offer their GPUs only through DRA, with each type that has GPUs."""
        for pool in self._snapshot.node_templates:
            if self._gpu_mechanisms(pool) == (True, False):
                yield from ((pool, name) for name, by_driver in self._predicted.items() if NVIDIA_DRIVER in by_driver)

    def _observations(self) -> list[ObservedDevices]:
        """Returns the records that the table should hold. Of several nodes, that with the most devices counts."""
        snapshot = self._snapshot
        fingerprints = {pool: template.fingerprint for pool, template in snapshot.node_templates.items()}
        records = {
            record.id: record
            for record in snapshot.state.seen_devices
            if fingerprints.get(record.pool) == record.fingerprint and snapshot.now < record.seen_at + _REMEMBER_SECONDS
        }
        current = [
            record
            for node in sorted(snapshot.nodes, key=lambda node: (node.created_at, node.name))
            if node.name in self.by_node and (fingerprint := fingerprints.get(node.labels.get(labels.NODE_POOL, "")))
            for record in self._observations_of(node, fingerprint)
        ]
        records |= {record.id: record for record in sorted(current, key=lambda record: len(record.as_list()))}
        return [record for _, record in sorted(records.items())]

    def _observations_of(self, node: Node, fingerprint: str) -> Iterator[ObservedDevices]:
        """Yields what the node shows of its type. One that was built from other manifests shows nothing."""
        pool, type_name = node.labels[labels.NODE_POOL], node.labels.get(labels.INSTANCE_TYPE, "")
        if node.fingerprint not in ("", fingerprint) or type_name not in self._snapshot.catalog.types:
            return
        by_driver: ByDriver = defaultdict(list)
        for entry in self.by_node[node.name]:
            by_driver[entry.device.driver].append(entry.device)
        for driver, devices in by_driver.items():
            comparable = [device for device in devices if driver != EFA_DRIVER or EFA_ATTRIBUTE in device.attributes]
            if len(comparable) < len(self._predicted.get(type_name, {}).get(driver, ())):
                continue  # a GPU has failed, or the node was launched without its EFAs
            counts = tuple(Counter(devices).items())
            if len(msgspec.json.encode(counts)) <= _MAX_RECORD_BYTES:
                yield ObservedDevices(
                    id=f"{pool}/{type_name}/{driver}",
                    pool=pool,
                    instance_type=type_name,
                    driver=driver,
                    fingerprint=fingerprint,
                    devices=counts,
                    seen_at=self._snapshot.now // _DAY_SECONDS * _DAY_SECONDS,  # so it is written once a day
                )

    def _type_corrections(self) -> Iterator[tuple[str, str, list[Device]]]:
        """Yields a type, a driver and its devices in any pool. A later entry overrules an earlier one.

        A type that has not been seen is taken to publish its GPUs as the types with the same model do. Partitions of
        GPUs say nothing about another pool.
        """
        whole = []
        for record in self.observations:
            predicted = self._predicted.get(record.instance_type, {}).get(record.driver, [])
            if record.driver != NVIDIA_DRIVER:
                whole.append(record)
            elif len(record.as_list()) == len(predicted):
                whole.append(record)
                for type_name, by_driver in self._predicted.items():
                    if predicted[0] in (gpus := by_driver.get(NVIDIA_DRIVER, [])):
                        yield type_name, NVIDIA_DRIVER, record.as_list()[:1] * len(gpus)
        for record in whole:
            yield record.instance_type, record.driver, record.as_list()

    def _pool_differences(self) -> Iterator[tuple[str, str, str, list[Device]]]:
        """Yields a pool, a type, a driver and its devices. A later entry overrules an earlier one."""
        for pool, template in self._snapshot.node_templates.items():
            has_only_plugin = self._gpu_mechanisms(pool) == (False, True)
            for type_name, by_driver in self._predicted.items():
                if has_only_plugin and NVIDIA_DRIVER in by_driver:
                    yield pool, type_name, NVIDIA_DRIVER, []
                if template.node_class.interfaces and EFA_DRIVER in by_driver:
                    yield pool, type_name, EFA_DRIVER, by_driver[EFA_DRIVER][: template.node_class.efa_interface_count]
        for record in self.observations:
            yield record.pool, record.instance_type, record.driver, record.as_list()

    def _gpu_mechanisms(self, pool: str) -> tuple[bool, bool]:
        """Returns whether any of the pool's current nodes runs NVIDIA's DRA driver, and any its device plugin."""
        fingerprint = self._snapshot.node_templates[pool].fingerprint
        nodes = [
            node
            for node in self._snapshot.nodes
            if node.labels.get(labels.NODE_POOL) == pool and node.fingerprint in ("", fingerprint)
        ]
        drivers = {entry.device.driver for node in nodes for entry in self.by_node.get(node.name, ())}
        return NVIDIA_DRIVER in drivers, any(node.allocatable.get(PLUGIN_RESOURCES[NVIDIA_DRIVER]) for node in nodes)
