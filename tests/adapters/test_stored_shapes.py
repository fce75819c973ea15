import random

from joiner.model.k8s import stored_shapes
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.requirements import equal_to


def test_shapes_that_do_not_compress_are_cut_to_the_largest_that_fit():
    chance = random.Random(0)
    shapes = [(PodShape((("cpu", cpu),), (equal_to({"a": chance.randbytes(500).hex()}),)), 1) for cpu in range(700)]

    data = stored_shapes.compress(shapes)

    kept = stored_shapes.decompress(data)
    assert stored_shapes.MAX_BYTES / 2 < len(data) <= stored_shapes.MAX_BYTES
    assert set(kept) == set(shapes[-len(kept) :])
