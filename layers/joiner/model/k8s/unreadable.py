"""Objects that Joiner reads only for the sake of pods and nodes, and could not decode in full."""

from msgspec import Struct


class UnreadableObject(Struct, frozen=True, omit_defaults=True):
    """A PersistentVolumeClaim, PersistentVolume, StorageClass, CSINode or Namespace that is set aside."""

    kind: str
    name: str
    problem: str  # why some of its fields could not be decoded
    namespace: str = ""  # empty for a kind that has none
    uid: str = ""
