"""Careful roll-outs: an image's age, a canary, room for DaemonSets, and leaving a zone."""

from datetime import UTC, datetime

from joiner_sandbox.cloud.images import MachineImage
from tests.documents import (
    ZONE,
    consolidating,
    daemon_set,
    deployment,
    example,
    node_class,
    node_pool,
    pod_budget,
    pod_term,
    required,
    spread,
)
from tests.invariants import PROTECTION, Invariants

APART = {"affinity": required("podAntiAffinity", pod_term("web"))}
DAY = 86400


def only(**rollout):
    return example("rollout", rollout=rollout, zones={})[0]


def publish(loop, release, age):
    account, image_id = loop.box.account, f"ami-{release:017}"
    fields = {
        "name": f"amazon-eks-node-al2023-x86_64-standard-{account.version}-v{release}",
        "owner_id": "602401143452",
    }
    created = datetime.fromtimestamp(loop.clock.now() - age, UTC)
    account.images.add(image_id, MachineImage("AL2023", "x86_64", ()), creation_date=created, public=True, **fields)
    path = f"/aws/service/eks/optimized-ami/{account.version}/amazon-linux-2023/x86_64/standard/recommended/image_id"
    account.images.parameters[path] = image_id
    loop.clock.jump(61)
    return image_id


def images(loop):
    return sorted(claim.image for claim in loop.box.state().claims)


def zones(loop):
    return sorted({node["metadata"]["labels"][ZONE] for node in loop.kube.nodes()})


def test_a_new_image_waits_until_it_is_old_enough_and_then_one_canary_goes_first(loop, command):
    loop.start(*example("rollout"))
    old = publish(loop, 20260101, 30 * DAY)
    new = publish(loop, 20260201, DAY)
    loop.run_fleet(deployment("web", 3, **APART), pods=3)
    loop.minute()
    assert (images(loop), loop.reasons()) == ([old] * 3, [])
    assert f"minImageAge: {new} waits until" in command("explain", loop.alive()[0].hostname).stdout

    loop.clock.jump(2 * DAY)
    loop.minutes_until(lambda: images(loop) == [old, old, new] and loop.is_at_rest())
    loop.clock.jump(600)
    loop.minute()
    assert loop.reasons() == ["Drifted"]
    assert "(Canary)" in command("explain", loop.alive()[0].hostname).stdout

    loop.clock.jump(300)
    loop.minute()
    assert loop.reasons() == ["Drifted"] * 3


def test_a_canary_on_which_a_pod_is_not_ready_stops_the_roll_for_good(loop, command):
    loop.start(only(canary="1m"), consolidating())
    loop.run_fleet(deployment("web", 3, **APART), pods=3)
    loop.box.pods.becomes_ready = lambda _: False
    loop.redeploy(only(canary="1m"), consolidating(), node_class(tags={"broken": "yes"}))

    loop.minutes_until(lambda: len(loop.launched()) == 4 and loop.is_at_rest())
    loop.box.pods.becomes_ready = lambda _: True
    loop.submit(deployment("other", 1, "1900m"), pending=1)  # whose new node is as well as can be
    loop.minutes_until(lambda: loop.ready("other"))
    loop.clock.jump(DAY)
    loop.minute()

    assert (len(loop.ready("web")), loop.reasons()) == (2, ["Drifted"])
    assert "is not Ready on it" in command("explain", loop.alive()[0].hostname).stdout


def test_one_pod_is_evicted_for_a_new_daemon_set_once_it_has_a_node_to_go_to(loop):
    loop.start(only(makeRoomForDaemonSets=True), node_pool())
    protected = deployment("ledger", 1, "400m", annotations={PROTECTION: "true"})
    loop.run_fleet(protected, deployment("web", 1, "500m"), deployment("api", 1, "900m"), pods=3)
    (home,), invariants = loop.alive(), Invariants(loop)
    loop.submit(daemon_set("agent", "450m"), pending=1)

    loop.box.tick("consolidate")
    assert (len(loop.launched()), loop.evicted()) == (2, [])
    loop.minutes_until(lambda: len(loop.ready("agent")) == 2 and loop.is_at_rest())

    invariants.check()
    assert [name.split("-")[0] for name in loop.evicted()] == ["default/web"]
    assert (home in loop.alive(), loop.tainted(), len(loop.running())) == (True, [], 5)
    assert "exclude-from" not in str(loop.node(home.hostname)["metadata"]["labels"])


def test_a_node_too_small_for_a_new_daemon_set_is_replaced_only_where_that_is_asked_for(loop):
    loop.start()
    loop.run_fleet(deployment("web", 1), pods=1)
    loop.submit(daemon_set("agent", "2500m"), pending=1)
    loop.minute()
    assert loop.reasons() == []

    loop.redeploy(only(makeRoomForDaemonSets=True), node_pool())
    loop.minutes_until(lambda: loop.types() == ["c7i.xlarge"] and len(loop.running()) == 2)

    assert loop.reasons() == ["Drifted"]


def test_a_zone_is_left_on_request_and_during_a_zonal_shift_within_budgets(loop, command):
    pool = consolidating(budgets=["1"])
    loop.start(*example("rollout", zones={"followZonalShift": True}), pool)
    loop.run_fleet(deployment("web", 2, **APART), pod_budget("web", maxUnavailable=1), pods=2)
    invariants = Invariants(loop, "1")
    assert zones(loop) == ["us-east-1a"]

    loop.redeploy(*example("rollout", zones={"leave": ["us-east-1a"], "followZonalShift": True}), pool)
    loop.minutes_until(lambda: zones(loop) == ["us-east-1b"] and loop.is_at_rest())
    away = loop.kube.nodes()[0]["metadata"]["labels"]["topology.k8s.aws/zone-id"]
    loop.box.account.zonal_shifts.append({"awayFrom": away, "appliedStatus": "NOT_APPLIED"})
    loop.minute()
    assert len(loop.reasons()) == 2

    loop.box.account.zonal_shifts[0]["appliedStatus"] = "APPLIED"
    loop.minutes_until(lambda: zones(loop) == ["us-east-1c"] and loop.is_at_rest())

    invariants.check()
    assert loop.reasons() == ["LeavingZone"] * 4
    assert "a zonal shift has moved traffic away from us-east-1b" in command("status").stdout.replace("\n", " ")


def test_a_node_stays_in_a_zone_that_its_pods_spread_insists_on(loop, command):
    loop.start()
    loop.run_fleet(deployment("web", 3, topologySpreadConstraints=[spread("web")]), pods=3)
    (there,) = [node for node in loop.kube.nodes() if node["metadata"]["labels"][ZONE] == "us-east-1c"]

    loop.redeploy(*example("rollout"), node_pool())
    loop.minute()

    assert loop.reasons() == []
    assert "nodeTaintsPolicy: Honor" in command("explain", there["metadata"]["name"]).stdout
