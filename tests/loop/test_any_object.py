"""Rule 13 as a property: no pod, node or budget that the real API server accepts makes a pass raise.

ODD_RUNS sets the number of clusters, and ODD_SEED the first seed.
"""

import json
import os
import random
import re
from collections import Counter
from http import HTTPStatus

import msgspec
import pytest
from msgspec.structs import replace

from joiner.kube import decode, wire
from joiner.kube.transport import KubeError
from joiner.model.decisions import Decision
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import MAX_AMOUNT, parse_thousandths, saturated_thousandths
from joiner.planning import outcomes, planner, shadow
from joiner.planning.nodeclaim import transitions
from joiner.planning.policy_status import policy_statuses
from joiner.state import table
from joiner.workflows.disruption import commands
from joiner_sandbox.kube_client import collection_of, path_of
from tests import documents as d
from tests.odd_objects import NODE_NAMES, OVERHEADS, PRIORITIES, TEAM, UNSCHEDULABLE, OddObjects, listed, quantity_text

RUNS = int(os.environ.get("ODD_RUNS") or 50)
FIRST_SEED = int(os.environ.get("ODD_SEED") or 0)
REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
PLAIN = d.pod("plain", "5", metadata={"namespace": "plain"}, status=UNSCHEDULABLE)
# A dry run of a status needs an object that exists. No scheduler looks at this pod.
STATUS_HOLDERS = {"Pod": d.pod("holder", schedulerName="nobody"), "PodDisruptionBudget": d.pod_budget("holder")}

# The server reads these and stores another spelling: no number as in "Gi", minus zero, and spaces around the text.
NEVER_STORED = re.compile(r"^(?!\+?\.?[0-9])| $")
TOO_LONG_FOR_A_SETTING = re.compile(r"[0-9]{31}|[eE][+-]?[0-9]{3}")


class Judge:
    """Asks the API server what it would store for an object, and counts its answers."""

    def __init__(self, kube):
        self.kube, self.asked, self.accepted = kube, Counter(), Counter()

    def stored(self, document, status=None):
        """Returns the object as it would be stored, or None if it or its status is refused."""
        kind = document["kind"]
        self.asked[kind] += 1
        try:
            stored = self.kube.call("POST", f"{collection_of(document)}?dryRun=All", document)
            if status:
                path = f"{path_of(STATUS_HOLDERS[kind])}/status?dryRun=All"
                stored["status"] = self.kube.patch(path, {"status": status})["status"]
        except KubeError as error:
            if error.status not in REFUSALS:
                raise
            return None
        self.accepted[kind] += 1
        # These differ from run to run, and a seed must always give the same cluster.
        stored["metadata"] |= {"uid": document["metadata"]["name"], "creationTimestamp": "2027-01-15T06:00:00Z"}
        return stored


@pytest.fixture
def judge(shared_sandbox):
    def named(group, kind, name, **fields):
        return {"apiVersion": f"{group}.k8s.io/v1", "kind": kind, "metadata": {"name": name}, **fields}

    needed = [
        *(named("scheduling", "PriorityClass", name, value=value) for name, value in PRIORITIES.items()),
        *(
            named("node", "RuntimeClass", name, handler="odd", overhead={"podFixed": overhead})
            for name, overhead in OVERHEADS.items()
        ),
        *STATUS_HOLDERS.values(),
    ]
    for document in needed:
        shared_sandbox.kube.create(document)
    yield Judge(shared_sandbox.kube)
    for document in needed:
        shared_sandbox.kube.call("DELETE", path_of(document))


@pytest.fixture(scope="module")
def empty_cluster():
    spot = [d.needs(d.CAPACITY_TYPE, "In", "spot"), d.needs(d.FAMILY, "In", "m7i", "m7g", "g5")]
    return d.snapshot_of(
        d.cluster(surge={"namespaces": ["default"]}),
        d.consolidating(requirements=[d.needs(TEAM, "Exists")]),
        d.consolidating("spot", spot, limits={"cpu": 40}, weight=10, template={"expireAfter": "1h"}),
        d.node_pool("static", replicas=1),
        d.daemon_set("agent"),
        d.storage_class("disks", d.ZONES[1]),
        d.volume_claim("zonal", "disks"),
        d.volume_claim("exclusive", "disks", mode="ReadWriteOncePod"),
    )


def draw_pods(odd, judge):
    pods = []
    for number in range(odd.pick(3, 5, 8)):
        document = odd.pod(f"odd-{number}")
        if pod := judge.stored(document, odd.pod_status(is_bound="nodeName" in document["spec"])):
            pod["metadata"] |= odd.some(odd.oddness / 3, deletionTimestamp=odd.time())
            for replica in range(odd.pick(1, 1, 2, 3, 8)):
                name = f"odd-{number}-{replica}"
                pods.append(pod | {"metadata": pod["metadata"] | {"name": name, "uid": name}})
    return pods


def draw_cluster(empty_cluster, judge, seed):
    """Returns a snapshot of odd objects and one plain pod. Each node that names a pool is Joiner's."""
    odd = OddObjects(random.Random(seed))
    names = (*NODE_NAMES[:3], odd.pick(*NODE_NAMES[3:])) if odd.bound_share else odd.pick("", "", "a")
    nodes = list(filter(None, (judge.stored(odd.node(name)) for name in names)))
    for node in nodes:  # admission adds this taint, and a controller lifts it
        node["spec"]["taints"] = [each for each in node["spec"]["taints"] if not each["key"].endswith("/not-ready")]
    budgets = [judge.stored(odd.pod_budget(name), odd.pod_budget_status()) for name in odd.pick("", "x", "xy")]
    snapshot = replace(
        empty_cluster,
        nodes=tuple(map(decode.node, listed(wire.Node, *nodes))),
        pods=tuple(decode.pods(listed(wire.Pod, *draw_pods(odd, judge), PLAIN))),
        pod_budgets=tuple(map(decode.pod_budget, listed(wire.PodDisruptionBudget, *filter(None, budgets)))),
    )
    return shadow.as_if_active(snapshot, ["default", "spot", "static", "gone"])


def is_plain_pod_repelled(snapshot):
    """Whether a required anti-affinity selects the plain pod, which kube-scheduler would honour too."""
    terms = (term for pod in snapshot.pods for term in pod.shape.anti_affinity if not term.weight)
    return any(term.selector.matches("plain", {}, {}) for term in terms)


def check_pass(snapshot):
    """Plans, encodes all that a pass would store, and plans again with the new NodeClaims. Returns the first plan."""
    plan = planner.plan(snapshot)

    served = {pod.name for node in (*plan.launch, *plan.place) for pod in node.pods}
    assert "plain" in served or is_plain_pod_repelled(snapshot)
    assert all(labels.is_valid_value(value) for node in plan.launch for value in node.chosen_labels.values())
    assert msgspec.json.encode(policy_statuses(snapshot, plan))

    new_claims = [
        transitions.planned(snapshot, node, f"new-{number}", "launch", snapshot.now)
        for number, node in enumerate(plan.launch)
    ]
    claims = {claim.id: claim for claim in snapshot.state.claims}
    disruptions = [
        commands._new_disruption(snapshot, claims[removal.claim], removal, (), snapshot.now)
        for removal in (*plan.remove, *plan.partial_drains)
    ]
    for record in (*new_claims, *disruptions):
        item = table._encode(record)
        assert table._decode(item) == record
        assert len(json.dumps(item)) < 40_000
        assert len(record.id.encode()) <= 1024
    decision = Decision("consolidate", outcomes.outcome_of("consolidate", snapshot, plan), snapshot)
    assert msgspec.json.decode(msgspec.json.encode(decision), type=Decision).snapshot.pods == snapshot.pods

    state = replace(snapshot.state, claims=(*claims.values(), *new_claims), disruptions=tuple(disruptions))
    next_plan = planner.plan_launches(replace(snapshot, state=state))
    assert "plain" not in {each.pod.name for each in next_plan.unschedulable} or is_plain_pod_repelled(snapshot)
    return plan


def test_no_accepted_object_keeps_a_plain_pod_from_its_node(empty_cluster, judge):
    seen = Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + RUNS):
        try:
            snapshot = draw_cluster(empty_cluster, judge, seed)
            plan = check_pass(snapshot)
        except Exception as error:
            error.add_note(f"to repeat: ODD_SEED={seed} ODD_RUNS=1")
            raise
        seen["plain pod is free"] += not is_plain_pod_repelled(snapshot)
        seen["odd pod gets a node"] += any(pod.name != "plain" for node in plan.launch for pod in node.real_pods)
        seen["odd pod is evicted"] += any(pod.node == each.node for each in plan.remove for pod in snapshot.pods)

    shares = {kind: judge.accepted[kind] / asked for kind, asked in judge.asked.items()}
    assert min(shares.values()) > 0.5, shares
    assert min(seen.values()) >= RUNS // 10, seen


def test_quantities_mean_what_they_mean_to_the_api_server(judge):
    """The text as written must be read as the server's own spelling of it is, and be refused if the server refuses."""
    chance = random.Random(FIRST_SEED)
    for _ in range(10 * RUNS):
        text = quantity_text(chance)
        stored = judge.stored(d.node("n", status={"capacity": {"memory": text}}))
        if stored is None:
            for parse in (saturated_thousandths, parse_thousandths):
                with pytest.raises(ValueError, match="is not a quantity"):
                    parse(text)
            continue
        thousandths = saturated_thousandths(stored["status"]["capacity"]["memory"])
        if not NEVER_STORED.search(text):
            assert saturated_thousandths(text) == thousandths, text
        if not (NEVER_STORED.search(text) or TOO_LONG_FOR_A_SETTING.search(text)):
            assert min(parse_thousandths(text), MAX_AMOUNT * 1000) == thousandths, text

    assert 0.5 < judge.accepted["Node"] / judge.asked["Node"] < 0.95
