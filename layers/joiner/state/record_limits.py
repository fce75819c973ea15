"""Limits on the records whose lists and messages grow with the cluster, so that each fits a 400 KB item.

A Disruption is the largest, with seven lists and two messages. A NodeClaim's shapes are limited in `stored_shapes`, and
a Launch's request in `aws.fleet`.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from joiner.model.records.backoffs import BackOff
from joiner.model.records.base import Record
from joiner.model.records.disruptions import Disruption, RemovedNode
from joiner.model.records.node_claims import NodeClaim
from joiner.state.record_store import Stored

# EC2's largest nodes run 737 pods. This holds the uids of twice as many, or a workload's name of 78 bytes for each.
MAX_LIST_BYTES = 60_000
MAX_MESSAGE_LENGTH = 1000
MAX_POD_NAME_BYTES = 30_000  # for the names that are kept for the history

# Losing the end of one of these lists only weakens a check, whereas a record that cannot be written fails every pass.
_LISTS: dict[type[Record], tuple[str, ...]] = {
    Disruption: (
        "replacements",
        "destinations",
        "workloads",
        "unschedulable_workloads",
        "pod_uids_to_evict",
        "tolerating_pod_uids",
    ),
    RemovedNode: ("workloads",),
    BackOff: ("keys",),
}
_MESSAGES: dict[type[Record], tuple[str, ...]] = {Disruption: ("detail", "waits_for"), BackOff: ("reason",)}


def within_limits(record: Stored) -> Stored:
    """Returns the record with the end cut off each list and message that is too long."""
    changes: dict[str, Any] = {}
    for name in _LISTS.get(type(record), ()):
        changes[name] = first_that_fit(getattr(record, name), MAX_LIST_BYTES)
    for name in _MESSAGES.get(type(record), ()):
        changes[name] = getattr(record, name)[:MAX_MESSAGE_LENGTH]
    if isinstance(record, Disruption):
        changes["pods"] = first_that_fit(record.pods, MAX_POD_NAME_BYTES)
    if isinstance(record, NodeClaim) and record.purpose:
        changes["purpose"] = replace(record.purpose, pods=first_that_fit(record.purpose.pods, MAX_POD_NAME_BYTES))
    return replace(record, **changes)


def first_that_fit(entries: tuple[str, ...], max_bytes: int) -> tuple[str, ...]:
    """Returns as many of the first entries as take at most `max_bytes` in JSON."""
    size = 0
    for index, entry in enumerate(entries):
        size += len(msgspec.json.encode(entry)) + len(",")
        if size > max_bytes:
            return entries[:index]
    return entries
