"""Persistent volumes, and what they ask of a pod's node."""

from msgspec import Struct

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import ATTACH_PREFIX
from joiner.model.k8s.requirements import ANYWHERE, Requirement, Terms

EBS_DRIVER = "ebs.csi.aws.com"
NO_PROVISIONER = "kubernetes.io/no-provisioner"


class VolumeClaim(Struct, frozen=True, omit_defaults=True):
    volume: str = ""
    storage_class: str | None = None  # None means the default class
    selected_node: str = ""
    for_one_pod: bool = False
    deleting: bool = False


class Volume(Struct, frozen=True, omit_defaults=True):
    driver: str = ""
    terms: Terms = ANYWHERE


class StorageClass(Struct, frozen=True, omit_defaults=True):
    driver: str
    terms: Terms = ANYWHERE
    waits_for_pod: bool = True
    is_default: bool = False


class VolumeNeeds(Struct, frozen=True):
    places: tuple[Terms, ...] = ()  # the node must satisfy one term of each
    attachments: tuple[tuple[str, str], ...] = ()  # a resource, and the claim that takes one of it
    problem: str = ""  # why no node would help


class Storage(Struct, frozen=True, omit_defaults=True):
    claims: dict[str, VolumeClaim] = {}  # by "namespace/name"
    volumes: dict[str, Volume] = {}
    classes: dict[str, StorageClass] = {}
    attach_limits: dict[str, dict[str, int]] = {}  # by node, then resource

    def needs_of(self, pod: Pod) -> VolumeNeeds:
        places, attachments, problem = [], [], ""
        for key in pod.volume_keys:
            found = self._volume(key)
            if isinstance(found, str):
                problem = problem or f"PersistentVolumeClaim {key} {found}"
                continue
            places += [] if found.terms == ANYWHERE else [found.terms]
            attachments += [(ATTACH_PREFIX + found.driver, key)] if found.driver else []
        return VolumeNeeds(tuple(dict.fromkeys(places)), tuple(attachments), problem)

    def _volume(self, key: str) -> Volume | str:
        """The volume that a claim has or will get, or what is wrong with it."""
        claim = self.claims.get(key)
        if claim is None or claim.deleting:
            return "is being deleted" if claim else "does not exist"
        if claim.volume:
            return self.volumes.get(claim.volume) or f"is bound to {claim.volume}, which does not exist"
        defaults = (name for name, each in self.classes.items() if each.is_default)
        name = next(defaults, "") if claim.storage_class is None else claim.storage_class
        if name not in self.classes:
            return f"is not bound, and there is no StorageClass {name}" if name else "is not bound, and has no class"
        source = self.classes[name]
        if not source.waits_for_pod or source.driver == NO_PROVISIONER:
            return f"is not bound, and StorageClass {name} would not make its volume for a new node"
        if claim.selected_node:
            return Volume(source.driver, ((Requirement(labels.NODE_NAME_FIELD, "In", (claim.selected_node,)),),))
        return Volume(source.driver, source.terms)
