from joiner.model import allocatable
from joiner.model.config.cluster import Cluster
from joiner.model.config.node_class import NodeClass
from joiner.model.k8s.quantities import GIB, MIB, POD_ENI
from tests.documents import all_types


def test_an_m5_large_has_the_allocatable_that_eks_documents():
    kind, node_class = all_types()["m5.large"], NodeClass("default")

    result = allocatable.allocatable(node_class, kind, allocatable.capacity(node_class, kind, Cluster("test")))

    assert result == {"cpu": 1930, "memory": 6903 * MIB, "pods": 29, "ephemeral-storage": 17 * GIB, POD_ENI: 9}
