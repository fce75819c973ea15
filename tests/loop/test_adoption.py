"""`joiner adopt`, on nodes that are set up as Karpenter leaves them."""

import contextlib
import itertools
import json
from unittest import mock

import pytest

from joiner.aws.clients import Aws
from joiner.kube.transport import HttpTransport, KubeError
from joiner.model.clock import rfc3339
from joiner_cli import deployed
from joiner_cli.adoption import command as adoption
from tests import karpenter
from tests.documents import FAMILY, cluster, deployment, needs, node_class, node_pool, pod_term, required

APART = {"affinity": required("podAntiAffinity", pod_term("web"))}


def karpenter_nodes(loop, *pools, replicas=2):
    pools = pools or [node_pool()]
    loop.start(*pools)
    loop.run_fleet(deployment("web", replicas, **APART), pods=replicas)
    return karpenter.take_over(loop, *pools)


def adopt(command, *options):
    result = command("adopt", "-o", "json", *options)
    return result, json.loads(result.stdout or "null")


def pod_uids(loop):
    return sorted(pod["metadata"]["uid"] for pod in loop.running())


def test_nodes_are_adopted_with_no_pod_evicted_and_outlive_karpenters_crds(loop, command):
    karpenter.install_definitions(loop)
    theirs, pods = karpenter_nodes(loop), pod_uids(loop)
    # Since Karpenter launched them, the pool has changed to another family, image and set of groups.
    groups = [{"tags": {"karpenter.sh/discovery": "test"}}, {"tags": {"extra": "yes"}}]
    newer = node_class(amiSelectorTerms=[{"alias": "al2023@v20250101"}], securityGroupSelectorTerms=groups)
    pool = node_pool(requirements=[needs(FAMILY, "In", "r7i")], template={"expireAfter": "48h"})
    loop.redeploy(pool, newer)
    loop.clock.jump(24 * 3600)

    result, report = adopt(command)
    loop.minutes_until(lambda: len(loop.box.state().claims) == 2 and loop.claims_settled())
    loop.minute()
    karpenter.await_garbage_collector(loop)
    karpenter.delete_definitions(loop)
    loop.minute()

    assert result.exit_code == 0
    assert [(each["outcome"], len(each["notes"])) for each in report["nodes"]] == [("adopted", 3)] * 2
    assert (pod_uids(loop), loop.evicted(), len(loop.launched())) == (pods, [], 2)
    assert loop.lambdas.logs("Removal planned") == loop.lambdas.metric("Orphans") == []
    for node in loop.kube.nodes():
        assert node["metadata"]["finalizers"] == ["joiner.dev/termination"]
        assert node["metadata"].keys().isdisjoint({"ownerReferences", "deletionTimestamp"})
    tags = karpenter.tags_of(loop, theirs[0].instance_id)
    assert sorted(key for key in tags if "karpenter" in key or "eks" in key) == [
        "eks:eks-cluster-name",
        "karpenter.sh/nodepool",
    ]
    assert "Adopted" in command("history", theirs[0].instance_id).stdout
    assert tags["kubernetes.io/cluster/test"] == "owned"

    loop.clock.jump(24 * 3600)  # two days since they were launched, and one since they were adopted
    loop.minute()
    assert [line["reason"] for line in loop.lambdas.logs("Removal planned")] == ["Expired"] * 2


def test_an_adopted_node_drifts_at_the_next_change(loop, command):
    karpenter_nodes(loop, replicas=1)
    loop.redeploy(node_pool(), node_class(amiSelectorTerms=[{"alias": "al2023@v20250101"}]))
    adopt(command)
    loop.minute()
    loop.minute()
    assert loop.lambdas.logs("Removal planned") == []

    loop.redeploy(node_pool(), node_class(amiSelectorTerms=[{"alias": "al2023@v20250202"}]))
    loop.minute()

    assert [line["reason"] for line in loop.lambdas.logs("Removal planned")] == ["Drifted"]


@contextlib.contextmanager
def karpenters_lease(loop, renewed_in=0):
    spec = {"holderIdentity": "elsewhere", "renewTime": rfc3339(loop.clock.now() + renewed_in).replace("Z", ".000000Z")}
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "karpenter-leader-election"}}
    loop.apply(lease | {"spec": spec})
    try:
        yield
    finally:
        loop.kube.call("DELETE", "/apis/coordination.k8s.io/v1/namespaces/default/leases/karpenter-leader-election")


def test_adopt_waits_for_the_lease_of_a_karpenter_that_has_just_stopped(loop, command):
    karpenter_nodes(loop, replicas=1)
    stopped_at = loop.clock.now()

    with karpenters_lease(loop):
        result, report = adopt(command)

    assert (result.exit_code, report["nodes"][0]["outcome"]) == (0, "adopted")
    assert ("for its lease to run out" in result.stderr, loop.clock.now() >= stopped_at + 29) == (True, True)


def test_a_dry_run_and_every_refusal_change_nothing(loop, command):
    (theirs,) = karpenter_nodes(loop, replicas=1)

    def everything():
        return loop.kube.nodes(), loop.kube.items(karpenter.CLAIMS), karpenter.tags_of(loop, theirs.instance_id)

    def refusal(*options):
        result = command("adopt", *options)
        assert result.exit_code == 1
        return result.stderr

    before = everything()
    result, report = adopt(command, "--dry-run")
    assert (result.exit_code, report["nodes"][0]["outcome"]) == (0, "adoptable")
    assert "did you mean default?" in refusal("--pool", "defualt")

    karpenter.start_controller(loop)
    assert "kubectl -n default scale deployment karpenter --replicas 0" in refusal()
    karpenter.stop_controller(loop)
    with karpenters_lease(loop, renewed_in=3600):  # as if it went on being renewed
        assert "elsewhere has just renewed its lease" in refusal()

    loop.redeploy(cluster(mode="shadow"), node_pool())
    assert "pool default has mode: shadow" in refusal()
    loop.redeploy(node_pool("other"))
    assert "Joiner has no pool default" in refusal()
    assert everything() == before


def test_an_adoption_cut_short_at_any_write_is_safe_and_resumes(loop, command):
    """Each run is cut after one write more than the last. Joiner's own passes come in between."""
    (theirs,), pods = karpenter_nodes(loop, replicas=1), pod_uids(loop)
    send, call = HttpTransport.request, Aws.call

    def cut_after(count):
        writes = itertools.count(1)

        def guarded(real, is_write):
            def wrapper(self, *arguments, **options):
                answer = real(self, *arguments, **options)
                if is_write(arguments) and next(writes) == count:
                    raise KubeError(0, "the connection was lost")
                return answer

            return wrapper

        with (
            mock.patch.object(HttpTransport, "request", guarded(send, lambda given: given[0] != "GET")),
            mock.patch.object(Aws, "call", guarded(call, lambda given: given[1].endswith("_tags"))),
        ):
            return command("adopt")

    for count in range(1, 6):
        assert "run joiner adopt again" in cut_after(count).stderr
        loop.minute()
        tags, claims = karpenter.tags_of(loop, theirs.instance_id), loop.kube.items(karpenter.CLAIMS)
        is_karpenters = "karpenter.k8s.aws/ec2nodeclass" in tags
        assert claims or not is_karpenters  # or a Karpenter that came back would end the instance
        assert is_karpenters or "joiner.dev/cluster" in tags
        assert "ownerReferences" not in loop.node(theirs.node)["metadata"]

    assert command("adopt").exit_code == 0
    assert (pod_uids(loop), loop.kube.items(karpenter.CLAIMS)) == (pods, [])
    assert [claim.node for claim in loop.box.state().claims] == [theirs.node]
    assert "finalizers" not in loop.kube.items("/apis/karpenter.k8s.aws/v1/ec2nodeclasses")[0]["metadata"]


def test_a_node_that_karpenter_was_removing_is_left_and_a_returning_karpenter_stops_the_rest(loop, command):
    karpenter_nodes(loop, replicas=3)
    leaving = min(node["metadata"]["name"] for node in loop.kube.nodes())
    loop.kube.call("DELETE", f"/api/v1/nodes/{leaving}")

    def say(message):
        if message.startswith("1/2"):
            karpenter.start_controller(loop)
            loop.clock.jump(5)

    with pytest.raises(deployed.CommandError, match=r"stopped after 1 of 2 node\(s\): Karpenter has come back"):
        adoption.adopt(deployed.find(None, None), [], False, say)
    karpenter.stop_controller(loop)
    result, report = adopt(command)

    assert result.exit_code == 1
    assert [(each["outcome"], each["notes"]) for each in report["nodes"]] == [
        ("skipped", ["Karpenter was removing it"]),
        ("adopted", []),
    ]
    assert loop.node(leaving)["metadata"]["finalizers"] == [karpenter.FINALIZER]
