"""Keeping the pods that share a ReadWriteOnce EBS volume on one node, to which the volume attaches once.

kube-scheduler does not check this. A pod that it binds to a second node cannot start, so no node is launched for one.
"""

from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import ATTACH_PREFIX
from joiner.model.k8s.requirements import equal_to
from joiner.model.k8s.storage import EBS_DRIVER, Storage
from joiner.model.k8s.topology import PodAffinityTerm, PodSelector
from joiner.model.state_nodes import StateNode
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup, merge_groups

_EBS_ATTACHMENTS = ATTACH_PREFIX + EBS_DRIVER
_FIRST_USER = "(first user of)"  # a label that no real pod can have


def kept_together(groups: PodsByGroup, nodes: Collection[StateNode], storage: Storage) -> PodsByGroup:
    """Returns the groups, with each pod that shares such a volume tied to the node that has the volume or will get it.

    `nodes` are those that stay. Where none has the volume, its first pod may go anywhere, and the others follow it.
    """
    claims_of = {
        pod.key: _single_node_claims(pod, storage) for pods in groups.values() for pod in pods if pod.volume_claims
    }
    users = defaultdict(list)
    for pod_key, claim_keys in claims_of.items():
        for claim_key in claim_keys:
            users[claim_key].append(pod_key)
    if not users:
        return groups
    holders = {
        claim_key: node.name
        for node in nodes
        for pod in node.pods
        if pod.volume_claims and pod.node and pod.deletion_timestamp is None and pod.key not in claims_of
        for claim_key in pod.volume_keys
    }

    def group_for(pod: Pod, group: PodGroup) -> PodGroup:
        for claim_key in claims_of.get(pod.key, ()):
            first_user = PodSelector(equal_to({_FIRST_USER: claim_key}), (pod.namespace,))
            if claim_key in holders:
                on_that_node = (equal_to({labels.NODE_NAME_FIELD: holders[claim_key]}),)
                group = replace(_with_one_attachment_less(group), volume_terms=(*group.volume_terms, on_that_node))
            elif pod.key != users[claim_key][0]:
                beside_it = PodAffinityTerm(labels.HOSTNAME, first_user)
                group = replace(_with_one_attachment_less(group), volume_affinity=(*group.volume_affinity, beside_it))
            elif len(users[claim_key]) > 1:
                group = replace(group, matched_by=group.matched_by | {first_user})
        return group

    return merge_groups((group_for(pod, group), [pod]) for group, pods in groups.items() for pod in pods)


def _single_node_claims(pod: Pod, storage: Storage) -> list[str]:
    attachments = storage.requirements_of(pod).attachments
    return [
        key for resource, key in attachments if resource == _EBS_ATTACHMENTS and not storage.claims[key].for_many_nodes
    ]


def _with_one_attachment_less(group: PodGroup) -> PodGroup:
    counts = dict(group.attachments)
    counts[_EBS_ATTACHMENTS] -= 1
    return replace(group, attachments=tuple((resource, count) for resource, count in counts.items() if count))
