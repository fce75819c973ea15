"""Persistent volumes, and what they require of a pod's node."""

import math

from msgspec import Struct, field

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import ATTACH_PREFIX
from joiner.model.k8s.requirements import ANYWHERE, Requirement, Terms
from joiner.model.k8s.unreadable import UnreadableObject

EBS_DRIVER = "ebs.csi.aws.com"
NO_PROVISIONER = "kubernetes.io/no-provisioner"  # the provisioner of a StorageClass whose volumes are made by hand


class PersistentVolumeClaim(Struct, frozen=True, omit_defaults=True):
    """A PersistentVolumeClaim."""

    volume: str = ""  # the PersistentVolume that it is bound to; empty while it is unbound
    storage_class: str | None = None  # None means the default class
    selected_node: str = ""  # the node for which kube-scheduler has asked for its volume to be provisioned
    for_one_pod: bool = False  # whether its access mode is ReadWriteOncePod
    deleting: bool = False  # whether it has a deletionTimestamp
    is_bound: bool = False  # whether Kubernetes has finished binding it to `volume`
    is_half_bound: bool = False  # whether it names a volume, and Kubernetes has not finished binding it
    is_lost: bool = False  # whether its phase is Lost
    for_many_nodes: bool = False  # whether it is ReadWriteMany or ReadOnlyMany


class PersistentVolume(Struct, frozen=True, omit_defaults=True):
    """A PersistentVolume, or the one that a StorageClass is expected to provision."""

    driver: str = ""  # its CSI driver; empty if it has none
    node_affinity: Terms = field(default=ANYWHERE, name="terms")  # its required node affinity
    deleting: bool = False  # whether it has a deletionTimestamp


class StorageClass(Struct, frozen=True, omit_defaults=True):
    """A StorageClass, reduced to what decides where its volumes can be provisioned."""

    driver: str  # its provisioner
    terms: Terms = ANYWHERE  # allowedTopologies
    waits_for_pod: bool = True  # whether its volumeBindingMode is WaitForFirstConsumer
    is_default: bool = False
    created_at: float | None = None  # None for one from a file, which has yet to be created


class VolumeRequirements(Struct, frozen=True):
    """What all of one pod's volumes require of its node."""

    node_affinities: tuple[Terms, ...] = ()  # the volumes' node affinities; the node must satisfy one term of each
    # For each CSI volume: the attach-limit resource that it takes one unit of, and its PersistentVolumeClaim's key.
    attachments: tuple[tuple[str, str], ...] = ()
    problem: str = ""  # why the pod cannot run, whichever node is launched


class Storage(Struct, frozen=True, omit_defaults=True):
    """The cluster's PersistentVolumeClaims, PersistentVolumes, StorageClasses and CSINode attach limits."""

    claims: dict[str, PersistentVolumeClaim] = {}  # by "namespace/name"
    volumes: dict[str, PersistentVolume] = {}
    classes: dict[str, StorageClass] = {}
    attach_limits: dict[str, dict[str, int]] = {}  # by node, then resource
    unreadable: tuple[UnreadableObject, ...] = ()  # the objects of which the fields above hold only a part

    def requirements_of(self, pod: Pod) -> VolumeRequirements:
        """Returns what the pod's volumes require of its node, with the first problem that one of them has."""
        node_affinities = []
        attachments = []
        problem = ""
        for claim_key in pod.volume_keys:
            volume = self._volume_or_problem(claim_key)
            if isinstance(volume, str):
                problem = problem or f"PersistentVolumeClaim {claim_key} {volume}"
                continue
            if volume.node_affinity != ANYWHERE:
                node_affinities.append(volume.node_affinity)
            if volume.driver:
                attachments.append((ATTACH_PREFIX + volume.driver, claim_key))
        return VolumeRequirements(tuple(dict.fromkeys(node_affinities)), tuple(attachments), problem)

    def unreadable_for(self, claim_key: str) -> UnreadableObject | None:
        """Returns the PersistentVolumeClaim if it is unreadable, or else its volume or StorageClass if that is."""
        claim = self.claims.get(claim_key)
        if claim is None or not self.unreadable:
            return None
        namespace, _, name = claim_key.partition("/")
        source = ("PersistentVolume", claim.volume) if claim.volume else ("StorageClass", self.class_name(claim))
        for unreadable in self.unreadable:
            is_claim = (unreadable.namespace, unreadable.name) == (namespace, name)
            if is_claim or (unreadable.kind, unreadable.name) == source:
                return unreadable
        return None

    def _volume_or_problem(self, claim_key: str) -> PersistentVolume | str:
        """Returns the volume that a PersistentVolumeClaim has or will get, or a phrase that says why it has none."""
        claim = self.claims.get(claim_key)
        if claim is None:
            return "does not exist"
        if unreadable := self.unreadable_for(claim_key):
            return f"is set aside, as Joiner cannot read {unreadable.kind} {unreadable.name}"
        if claim.deleting:
            return "is being deleted"
        if claim.volume:
            return self._bound_volume_or_problem(claim)

        class_name = self.class_name(claim)
        storage_class = self.classes.get(class_name)
        if storage_class is None:
            if class_name:
                return f"is not bound, and there is no StorageClass {class_name}"
            return "is not bound, and has no class"
        if not storage_class.waits_for_pod or storage_class.driver == NO_PROVISIONER:
            cause = "it has no provisioner" if storage_class.waits_for_pod else "its volumeBindingMode is Immediate"
            return f"is not bound, and StorageClass {class_name} would not make its volume for a new node: {cause}"
        if claim.selected_node:
            on_selected_node = (Requirement(labels.NODE_NAME_FIELD, "In", (claim.selected_node,)),)
            return PersistentVolume(storage_class.driver, (on_selected_node,))
        return PersistentVolume(storage_class.driver, storage_class.terms)

    def _bound_volume_or_problem(self, claim: PersistentVolumeClaim) -> PersistentVolume | str:
        volume = self.volumes.get(claim.volume)
        if volume is None:
            return f"is bound to {claim.volume}, which does not exist"
        if claim.is_lost:
            return f"has lost its volume, {claim.volume}"
        if claim.is_half_bound:
            return f"is not yet bound to {claim.volume}: it lacks the annotation pv.kubernetes.io/bind-completed"
        return f"is bound to {claim.volume}, which is being deleted" if volume.deleting else volume

    def class_name(self, claim: PersistentVolumeClaim) -> str:
        """Returns the name of the claim's StorageClass. If it names none, that is the newest default class."""
        if claim.storage_class is not None:
            return claim.storage_class
        defaults = sorted(name for name, storage_class in self.classes.items() if storage_class.is_default)
        return max(defaults, key=lambda name: self.classes[name].created_at or math.inf, default="")
