"""`placement: bind`: Joiner fills the nodes that it launches, and then opens them to kube-scheduler."""

import math
from collections import Counter

import pytest

from joiner.planning import planner
from joiner.planning.nodeclaim.binding import HOLD_SECONDS
from joiner.workflows.disruption.release import release_nodes
from tests import documents as d
from tests.invariants import Invariants

BIND = d.cluster(placement="bind")
HELD_UNTIL = "joiner.dev/held-until"
ROLE_BINDING = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/joiner-bind"
UNLIKE = [
    d.deployment("small", 14, "250m", "512Mi"),
    d.deployment("cache", 5, "1", "14Gi"),
    d.deployment("large", 5, "5", "6Gi"),
]


def bound_by_joiner(loop):
    return Counter(line["pod"].removeprefix("default/").partition("-")[0] for line in loop.lambdas.logs("Pod bound"))


def cordoned(loop):
    return [node["metadata"]["name"] for node in loop.kube.nodes() if node["spec"].get("unschedulable")]


def boot_only(loop, machine, **options):
    loop.box.kubelets.boot_seconds = lambda each: 0 if each is machine else math.inf
    loop.box.kubelets.boot(**options)


def held_node(loop, *objects, pending=1):
    """Returns the name of a new node that is registered and held, and not yet Ready."""
    loop.start(BIND)
    loop.submit(*objects or [d.deployment("web", 1)], pending=pending)
    loop.box.tick("provision")
    loop.box.kubelets.boot(ready=False)
    loop.box.tick("provision")
    (name,) = cordoned(loop)
    return name


def make_ready(loop, name):
    loop.box.kubelets.set_ready(name)
    loop.wait(lambda: "node.kubernetes.io/not-ready" not in loop.taints(name))


def test_the_fleet_is_the_planned_one_although_its_nodes_boot_one_by_one(loop):
    loop.start(BIND)
    invariants = Invariants(loop)
    loop.submit(*UNLIKE, d.daemon_set("agent"), pending=24)
    loop.box.tick("provision")
    planned = loop.launched()

    for machine in planned:
        loop.box.kubelets.boot_seconds = lambda each, machine=machine: 0 if each is machine else math.inf
        loop.boot()
        loop.box.tick("provision")
    loop.wait(lambda: len(loop.running()) == 24 + len(planned))

    assert (len(planned) > 1, loop.launched(), cordoned(loop)) == (True, planned, [])
    assert bound_by_joiner(loop) == {"small": 14, "cache": 5, "large": 5}
    assert loop.lambdas.logs("Nodes wait for the rest of their plan") == []
    assert not any(HELD_UNTIL in node["metadata"]["annotations"] for node in loop.kube.nodes())
    invariants.check()


def test_a_held_node_runs_its_daemon_sets_and_gets_no_pod_until_it_is_ready(loop):
    name = held_node(loop, d.deployment("web", 1), d.daemon_set("agent", tolerations=[{"operator": "Exists"}]))

    loop.wait(lambda: loop.running())
    assert (len(loop.unschedulable()), len(loop.launched())) == (1, 1)

    make_ready(loop, name)
    loop.box.tick("provision")
    assert (bound_by_joiner(loop), cordoned(loop), loop.taints(name)) == ({"web": 1}, [], [])


def test_a_zone_spread_is_never_broken_on_the_way_and_needs_no_further_node(loop):
    loop.start(BIND)
    loop.submit(d.deployment("web", 9, topologySpreadConstraints=[d.spread("web", minDomains=3)]), pending=9)
    loop.box.tick("provision")
    first, sleep, bound_while_alone = loop.launched()[0], loop.clock.sleep, []

    def others_boot(seconds):
        loop.clock.sleep = sleep
        bound_while_alone.append(bound_by_joiner(loop)["web"])
        loop.box.kubelets.boot_seconds = lambda _: 0
        loop.boot()
        loop.box.tick("provision")

    loop.box.kubelets.boot_seconds = lambda each: 0 if each is first else math.inf
    loop.boot()
    loop.clock.sleep = others_boot
    loop.box.tick("provision")

    assert (bound_while_alone, bound_by_joiner(loop), len(loop.launched()), cordoned(loop)) == ([1], {"web": 9}, 3, [])


def test_a_pod_that_is_replaced_under_the_same_name_is_not_bound(loop):
    name = held_node(loop, d.pod("web"))
    make_ready(loop, name)

    def replace_pod(_):
        loop.kube.call("DELETE", "/api/v1/namespaces/default/pods/web", {"gracePeriodSeconds": 0})
        loop.apply(d.pod("web", "900"))

    loop.on_call("POST /api/v1/namespaces/default/pods/web/binding", replace_pod)
    loop.box.tick("provision")

    assert [pod["spec"].get("nodeName") for pod in loop.kube.pods()] == [None]


def test_a_pod_that_lands_while_joiner_plans_is_counted(loop, monkeypatch):
    name = held_node(loop, d.deployment("web", 3), pending=3)
    make_ready(loop, name)
    plan_launches, invariants = planner.plan_launches, Invariants(loop)

    def plan_slowly(*arguments, **options):
        monkeypatch.setattr(planner, "plan_launches", plan_launches)
        loop.apply(d.pod("pinned", "700m", nodeName=name))
        return plan_launches(*arguments, **options)

    monkeypatch.setattr(planner, "plan_launches", plan_slowly)
    loop.box.tick("provision")

    assert bound_by_joiner(loop) == {"web": 2}
    invariants.check()


def test_a_pod_with_an_unbound_volume_is_left_to_the_scheduler_with_its_room(loop):
    loop.start(BIND)
    storage = d.storage_class("gp3"), d.volume_claim("data", "gp3")

    loop.run_fleet(*storage, d.deployment("db", 1, volumes=d.mounting("data")), d.deployment("web", 2), pods=3)

    assert (bound_by_joiner(loop), len(loop.launched())) == ({"web": 2}, 1)


@pytest.mark.parametrize("how", ["deadline", "planning fails", "switched off", "uninstall", "uncordoned by hand"])
def test_a_hold_ends(loop, monkeypatch, how):
    name = held_node(loop)
    if how == "uninstall":
        release_nodes(loop.runtime_of("consolidate"))
    elif how == "planning fails":
        monkeypatch.setattr(planner, "plan_launches", lambda *_, **__: 1 / 0)
        loop.clock.jump(HOLD_SECONDS)
        with pytest.raises(ZeroDivisionError):
            loop.box.tick("provision")
    else:
        if how == "deadline":
            loop.clock.jump(HOLD_SECONDS)
        elif how == "switched off":
            loop.redeploy(d.node_pool())
            make_ready(loop, name)
        else:
            loop.kube.patch(f"/api/v1/nodes/{name}", {"spec": {"unschedulable": None}})
        loop.box.tick("provision")

    assert (cordoned(loop), HELD_UNTIL in loop.node(name)["metadata"]["annotations"]) == ([], False)
    assert bound_by_joiner(loop) == {}


def test_a_cordon_that_was_there_first_stays(loop):
    loop.start(BIND)
    loop.submit(d.deployment("web", 1), pending=1)
    loop.box.tick("provision")
    (name,) = loop.boot()
    loop.kube.patch(f"/api/v1/nodes/{name}", {"spec": {"unschedulable": True}})

    loop.box.tick("provision")
    loop.clock.jump(HOLD_SECONDS)
    loop.box.tick("provision")

    assert (cordoned(loop), bound_by_joiner(loop)) == ([name], {})


def test_without_the_right_the_scheduler_places_the_pods_and_later_nodes_are_not_held(loop):
    loop.start(BIND)
    loop.kube.call("DELETE", ROLE_BINDING)
    loop.run_fleet(d.deployment("web", 3), pods=3)
    assert (len(loop.lambdas.logs("Pod not bound")), bound_by_joiner(loop)) == (3, {})

    loop.submit(d.deployment("more", 1, "3"), pending=1)
    loop.box.tick("provision")
    loop.box.kubelets.boot(ready=False)
    loop.box.tick("provision")

    assert (len(loop.kube.nodes()), cordoned(loop)) == (2, [])


def test_the_right_is_granted_only_with_the_setting(loop, command, tmp_path):
    def has_right():
        bindings = loop.kube.items(ROLE_BINDING.rpartition("/")[0])
        return "joiner-bind" in [each["metadata"]["name"] for each in bindings]

    loop.start(BIND)
    granted = has_right()
    loop.redeploy(d.node_pool())
    (tmp_path / "cluster.yaml").write_text(d.as_yaml(BIND, d.node_pool(), d.node_class()))

    assert (granted, has_right()) == (True, False)
    assert "pods/binding" in command("rbac", str(tmp_path)).stdout
    assert "pods/binding" not in command("rbac").stdout


def test_the_successors_of_a_consolidation_are_bound_to_its_replacements(loop):
    loop.start(BIND, d.consolidating())
    loop.run_fleet(*UNLIKE, d.deployment("peak", 8, "7", "2Gi"), pods=32)
    invariants, before = Invariants(loop), sum(machine.price for machine in loop.alive())
    loop.lambdas.output.clear()

    loop.rescale(peak=0, large=2)
    loop.minutes_until(lambda: loop.evicted() and loop.is_at_rest() and not cordoned(loop))

    assert bound_by_joiner(loop).total() > 0
    assert (loop.lambdas.logs("Planned"), loop.lambdas.metric("RemovalsCalledOff")) == ([], [])
    assert sum(machine.price for machine in loop.alive()) < before / 2
    invariants.check()
