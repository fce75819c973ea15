"""Nodes that no longer match their pool, their class or the account are replaced, and so are those that expire."""

import base64
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from joiner.model.records.node_claims import JOIN_SECONDS
from joiner.state.table import key
from joiner_sandbox import certificates
from tests.documents import (
    ZONES,
    cluster,
    deployment,
    needs,
    node_class,
    node_pool,
    pod_budget,
    pod_term,
    required,
)
from tests.invariants import PROTECTION, Invariants

DISCOVERY = {"karpenter.sh/discovery": "test"}
ONE_AT_A_TIME = {"budgets": [{"nodes": "1"}]}
APART = required("podAntiAffinity", pod_term("web"))


def start(loop, *manifests, replicas=2, **fields):
    """Runs a Deployment with a node for each replica, and returns those machines."""
    loop.start(*manifests)
    loop.run_fleet(deployment("web", replicas, affinity=APART, **fields), pods=replicas)
    loop.minute()
    return loop.launched()


def new_certificate():
    with tempfile.TemporaryDirectory() as folder:
        return certificates.write_certificate(Path(folder))


def roll(loop, old):
    loop.minutes_until(lambda: all(machine.ended_at for machine in old) and loop.is_at_rest())
    return [line["why"] for line in loop.lambdas.logs("Removal planned")]


def test_removing_a_subnets_tag_empties_it_with_no_budget_broken_even_in_a_pool_at_its_limit(loop):
    old = start(loop, node_pool(limits={"nodes": 3}, disruption={"budgets": [{"nodes": "2"}]}), replicas=3)
    invariants, fewest = Invariants(loop, "2"), []
    loop.apply(pod_budget("web", minAvailable=2))
    loop.wait(lambda: loop.kube.items("/apis/policy/v1/poddisruptionbudgets")[0]["status"]["disruptionsAllowed"])
    loop.on_call("POST /api/v1/namespaces/default/pods/", lambda _: fewest.append(len(loop.running())), True, 99)
    (subnet,) = {claim.subnet for claim in loop.box.state().claims}

    loop.box.aws.call("ec2", "delete_tags", Resources=[subnet], Tags=[{"Key": "karpenter.sh/discovery"}])

    assert roll(loop, old) == [f"it has drifted: its node class no longer selects its subnet, {subnet}"] * 3
    assert (len(loop.running()), len(loop.launched())) == (3, 6)
    assert ZONES[0] not in {machine.zone for machine in loop.alive()}
    assert min(fewest) >= 2
    assert invariants.most_at_once == 2
    invariants.check()


def test_after_a_kubernetes_upgrade_the_alias_resolves_anew_and_the_nodes_roll_within_budget(loop):
    old = start(loop, node_pool(disruption=ONE_AT_A_TIME))
    invariants = Invariants(loop, "1")

    loop.box.account.version = "1.35"

    assert all("its image is" in why for why in roll(loop, old))
    assert [node["status"]["nodeInfo"]["kubeletVersion"] for node in loop.kube.nodes()] == ["v1.35.0"] * 2
    assert (len(loop.launched()), len(loop.evicted())) == (4, 2)
    assert {machine.image_id for machine in old}.isdisjoint(machine.image_id for machine in loop.alive())
    invariants.check()


def test_a_security_group_that_gains_the_tag_drifts_and_a_roomier_subnet_does_not(loop):
    old = start(loop, replicas=1)
    loop.box.account.seeder.add_subnet(old[0].zone, DISCOVERY)
    loop.minute()
    assert loop.lambdas.logs("Removal planned") == []

    group = loop.box.aws.call(
        "ec2", "create_security_group", GroupName="x", Description="x", VpcId=loop.box.account.seeder.vpc
    )
    loop.box.aws.call(
        "ec2", "create_tags", Resources=[group["GroupId"]], Tags=[{"Key": k, "Value": v} for k, v in DISCOVERY.items()]
    )

    (why,) = roll(loop, old)
    assert group["GroupId"] in why


def test_a_changed_pool_rolls_its_nodes_even_if_the_table_is_lost_meanwhile(loop):
    old = start(loop, replicas=1)
    loop.box.table.call("delete_item", Key=key("claim", loop.box.state().claims[0].id))

    loop.redeploy(node_pool(labels={"team": "a"}))

    assert roll(loop, old) == ["it has drifted: labels changed in pool default or its node class"]
    assert [node["metadata"]["labels"]["team"] for node in loop.kube.nodes()] == ["a"]


def test_a_node_from_a_version_without_fingerprints_or_finalizers_gets_both_and_does_not_drift(loop):
    (machine,) = start(loop, node_pool(labels={"team": "a"}), replicas=1)
    path = f"/api/v1/nodes/{machine.hostname}"
    loop.kube.patch(path, {"metadata": {"finalizers": None, "annotations": {"joiner.dev/fingerprint": None}}})
    loop.box.table.save(replace(loop.box.state().claims[0], fingerprint="", subnet="", security_groups=()))

    loop.minute()
    loop.minute()

    assert loop.lambdas.logs("Removal planned") == []
    assert loop.kube.get(path)["metadata"]["finalizers"] == ["joiner.dev/termination"]
    assert loop.box.state().claims[0].fingerprint.startswith("1 labels=")


def test_case_14_while_the_new_image_never_joins_no_old_node_is_drained_and_tries_grow_rare(loop):
    loop.start(node_pool(requirements=[needs("node.kubernetes.io/instance-type", "In", "c7i.xlarge")]))
    for total, name in enumerate(("web", "api"), 1):  # either node has room for the other's small pod
        loop.apply(deployment(name, 1, "3"))
        loop.minutes_until(lambda total=total: len(loop.running()) == total)
    loop.rescale(api=0)
    loop.apply(deployment("small", 1))
    old = loop.launched()
    loop.box.kubelets.broken = lambda _: True
    loop.await_scheduler()

    loop.box.account.version = "1.35"
    tries = []
    for _ in range(24):
        loop.minute()
        loop.clock.jump(JOIN_SECONDS)
        tries.append(len(loop.launched()) - len(old))

    assert loop.evicted() == []
    assert [machine.ended_at for machine in old] == [None, None]
    assert 0 < tries[-1] - tries[11] < tries[11]
    loop.minutes_until(lambda: loop.clock.jump(JOIN_SECONDS) or (loop.is_at_rest() and loop.alive() == old))
    assert loop.tainted() == []


def test_an_expired_node_waits_for_a_protected_pod_with_an_alarm_and_is_then_replaced_first(loop):
    old = start(loop, node_pool(template={"expireAfter": "2h"}), replicas=1)
    path = f"/api/v1/namespaces/default/pods/{loop.running()[0]['metadata']['name']}"
    loop.kube.patch(path, {"metadata": {"annotations": {PROTECTION: "true"}}})
    for hours, overdue in ((3, 0), (24, 1)):
        loop.clock.jump(hours * 3600)
        loop.minute()
        assert (loop.lambdas.metric("ExpiryOverdue")[-1], len(loop.launched())) == (overdue, 1)

    loop.kube.patch(path, {"metadata": {"annotations": {PROTECTION: None}}})
    loop.box.tick("consolidate", "consolidate")

    assert (len(loop.launched()), loop.evicted()) == (2, [])
    assert roll(loop, old)[0].startswith("it expired at")


@pytest.mark.parametrize("left", [34, 50], ids=["a tick at its last call", "no tick until the node ends"])
def test_forceful_expiry_ignores_budgets_and_deletes_a_protected_pod_when_the_grace_period_is_up(loop, left):
    template = {"expireAfter": "2h", "terminationGracePeriod": "10m"}
    pool = node_pool(template=template, disruption={"budgets": [{"nodes": "0"}]})
    old = start(loop, cluster(expiry="forceful"), pool, replicas=1, annotations={PROTECTION: "true"})
    loop.clock.jump(7200)
    loop.minute()
    (draining,) = loop.box.state().disruptions
    assert (draining.phase, loop.running()[0]["spec"]["nodeName"]) == ("draining", old[0].hostname)

    loop.clock.jump(draining.deadline - left - loop.clock.now())
    loop.box.tick("consolidate")

    assert len(loop.lambdas.logs("Pod deleted before the deadline")) == 1
    assert len(roll(loop, old)) == 1


@pytest.mark.parametrize("successor", [[node_pool("other")], []], ids=["one pool removed", "no pool left"])
def test_a_removed_pool_is_drained_but_a_configuration_with_no_pool_removes_nothing(loop, successor):
    old = start(loop, replicas=1)

    loop.redeploy(node_class(), *successor)
    for _ in range(3):
        loop.minute()

    assert bool(old[0].ended_at) == bool(successor)
    assert [claim.pool for claim in loop.box.state().claims] == ["other" if successor else "default"]
    assert len(loop.running()) == 1


def test_a_new_certificate_of_the_cluster_drifts_its_nodes_once_and_an_upgrade_does_not(loop):
    old = start(loop, node_pool(disruption=ONE_AT_A_TIME))
    loop.box.table.write([replace(claim, certificates=()) for claim in loop.box.state().claims])  # as a release left it
    for _ in range(2):
        loop.minute()
    assert loop.reasons() == []

    account, bundle = loop.box.account, base64.b64decode(loop.box.plane.certificate_authority)
    account.certificate_authority = base64.b64encode(bundle + new_certificate()).decode()
    assert ["has a new certificate" in why for why in roll(loop, old)] == [True, True]

    account.certificate_authority = base64.b64encode(bundle).decode()  # the end of a rotation only takes one away
    for _ in range(2):
        loop.minute()
    assert len(loop.launched()) == 4
