from joiner.model import sizing
from joiner.model.classes import NodeClass
from joiner.model.cluster import Cluster
from joiner.model.quantities import GIB, MIB
from tests.documents import all_types


def test_an_m5_large_has_the_allocatable_that_eks_documents():
    kind, node_class = all_types()["m5.large"], NodeClass("default")

    room = sizing.allocatable(node_class, kind, sizing.capacity(node_class, kind, Cluster("test")))

    assert room == {"cpu": 1930, "memory": 6903 * MIB, "pods": 29, "ephemeral-storage": 17 * GIB}
