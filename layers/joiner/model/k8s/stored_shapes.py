"""Pod shapes as a NodeClaim's item stores them, within a fixed size."""

import base64
import zlib
from collections.abc import Sequence

import msgspec

from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.quantities import CPU, MEMORY

ShapeCounts = tuple[tuple[PodShape, int], ...]

# This leaves 18 KB for the rest of each NodeClaim, in a transaction of 99 NodeClaims and at most 4 MB.
MAX_BYTES = 24_000
_MAX_SHAPE_BYTES = MAX_BYTES - 1000  # leaves room for the count


def fit_uncompressed(shapes: ShapeCounts) -> bool:
    return len(msgspec.json.encode(shapes)) <= MAX_BYTES


def is_storable(shape: PodShape) -> bool:
    """Whether a NodeClaim has room for this shape alone."""
    text = msgspec.json.encode(shape)
    return len(text) <= _MAX_SHAPE_BYTES or len(_compressed(text)) <= _MAX_SHAPE_BYTES


def compress(shapes: Sequence[tuple[PodShape, int]]) -> str:
    """Returns the shapes in at most MAX_BYTES. Those of a full node differ little, and fit with room to spare.

    If they do not, those with the smallest requests are left out. The node still has room for their pods, and small
    pods are the ones that first fit is surest to place again.
    """
    while len(data := _compressed(msgspec.json.encode(shapes))) > MAX_BYTES:
        shapes = sorted(shapes, key=_largest_first)[: len(shapes) * 3 // 4]
    return data


def decompress(data: str) -> ShapeCounts:
    return msgspec.json.decode(zlib.decompress(base64.b64decode(data)), type=ShapeCounts)


def _compressed(text: bytes) -> str:
    return base64.b64encode(zlib.compress(text)).decode()


def _largest_first(entry: tuple[PodShape, int]) -> tuple[int, int]:
    shape, _ = entry
    return -shape.requests.get(CPU, 0), -shape.requests.get(MEMORY, 0)
