import json

import pytest

from joiner.kube import api, decode, wire
from joiner.model.k8s.quantities import GIB, MIB, parse_amount, parse_duration
from tests.documents import container, deployment, pod, read


def requests_of(**spec):
    needs = read(pod("a", **spec)).objects.pods[0].shape.requests
    del needs["pods"]
    return needs


@pytest.mark.parametrize(
    ("resource", "text", "amount"),
    [
        ("cpu", "2", 2000),
        ("cpu", "0.1", 100),
        ("cpu", "100u", 1),
        ("memory", "2.5Gi", 5 * GIB // 2),
        ("memory", "129e6", 129_000_000),
        ("memory", "1k", 1000),
        ("memory", "100m", 1),
        ("memory", "1E", 10**18),
    ],
)
def test_quantities_are_read_as_kubernetes_reads_them(resource, text, amount):
    assert parse_amount(resource, text) == amount


@pytest.mark.parametrize("text", ["", "2GB", "1K", "-1", "1 Gi", "1e999", "٣"])
def test_what_is_no_quantity_is_refused(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        parse_amount("memory", text)


def test_durations_compound():
    assert parse_duration("1h30m15s") == 5415


SIDECAR = container("1", "0", name="sidecar", restartPolicy="Always")
INIT = container("3", "0", name="init")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"containers": [container("1", "1Gi"), container("250m", "1Gi")]}, {"cpu": 1250, "memory": 2 * GIB}),
        (
            {"containers": [{"resources": {"limits": {"cpu": 2, "memory": "1Gi"}, "requests": {"cpu": 1}}}]},
            {"cpu": 1000, "memory": GIB},
        ),
        ({"containers": [container("2", "0")], "initContainers": [SIDECAR, INIT]}, {"cpu": 4000}),
        ({"containers": [container("2", "0")], "initContainers": [INIT, SIDECAR]}, {"cpu": 3000}),
        (
            {"containers": [container("1", "0")], "overhead": {"cpu": "250m", "memory": "120Mi"}},
            {"cpu": 1250, "memory": 120 * MIB},
        ),
        (
            {"containers": [container("1", "1Gi")], "resources": {"requests": {"cpu": 3}, "limits": {"memory": "4Gi"}}},
            {"cpu": 3000, "memory": GIB},
        ),
        (
            {"containers": [{"ports": [{"containerPort": 53, "protocol": "UDP"}]}], "hostNetwork": True},
            {"hostport:53/UDP": 1000},
        ),
    ],
)
def test_requests_are_computed_as_the_scheduler_computes_them(spec, expected):
    assert requests_of(**spec) == expected


def test_a_workload_stands_for_pending_pods_only_where_the_input_has_none_of_its_own():
    job = deployment("job", 0) | {"apiVersion": "batch/v1", "kind": "Job"}
    job["spec"] |= {"parallelism": 5, "completions": 2}
    replica_set = deployment("web-abc", 2) | {"kind": "ReplicaSet"}
    replica_set["metadata"]["ownerReferences"] = [{"kind": "Deployment", "name": "web", "controller": True}]
    running = pod("api-xyz", metadata={"labels": {"app": "api"}}, nodeName="n")

    pods = read(deployment("web", 2), replica_set, deployment("api", 9), running, job).objects.pods

    assert sorted(each.name for each in pods) == ["api-xyz", "job-0", "job-1", "web-0", "web-1"]


def test_pods_side_by_side_share_a_shape_only_where_nothing_that_it_depends_on_differs():
    base = {"metadata": {"name": "a", "labels": {"app": "web"}}, "spec": {"containers": [{}]}}
    variants = [
        base | {"spec": base["spec"] | {"nodeName": "n", "volumes": [{"persistentVolumeClaim": {"claimName": "c"}}]}},
        base | {"metadata": {"name": "b", "labels": {"app": "db"}}},
        base | {"metadata": base["metadata"] | {"namespace": "other"}},
        base | {"spec": {"containers": [{"resources": {"requests": {"cpu": "1"}}}]}},
    ]
    sources = [api.parse(json.dumps(each).encode(), wire.Pod) for variant in variants for each in (base, variant)]

    assert decode.pods(sources) == [decode.pod(each) for each in sources]
