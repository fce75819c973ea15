"""Validation must reject each way in which a plan can be wrong."""

import pytest
from msgspec.structs import replace

from joiner.model.ec2.catalog import Offering
from joiner.model.plan import Command, Placement, Removal
from joiner.model.records.reasons import Reason
from joiner.model.scenario import scenario_of
from joiner.planning import planner
from joiner.planning.validation.launches import PlanRejectedError, validate_launches
from joiner.planning.validation.removals import validate_removals
from tests.documents import ZONE, ZONES, daemon_set, node, node_pool, pod, snapshot_of

SNAPSHOT = snapshot_of(
    node_pool(limits={"cpu": 14}),
    daemon_set("agent", "500m"),
    node("full"),
    pod("resident", "3500m", nodeName="full"),
    node("elsewhere", pool=None, status={"allocatable": {"cpu": 64, "memory": "64Gi", "pods": 9}}),
    pod("a", "1500m", nodeSelector={ZONE: ZONES[1]}),
)
PLAN = planner.plan(SNAPSHOT)
(NEW,) = PLAN.launch


def also_offering(instance_type, zone=ZONES[1], capacity_type="on-demand", discount=0):
    offering = Offering(
        instance_type, zone, capacity_type, SNAPSHOT.catalog.price(instance_type, zone, capacity_type) - discount
    )
    return {"launch": (replace(NEW, offerings=(*NEW.offerings, offering)),)}


def removing(name, reason):
    return {"commands": (Command((Removal(name, "full", reason),)),)}


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ({"launch": ()}, "missing from the plan"),
        ({"launch": (NEW, NEW)}, "planned twice"),
        (also_offering("c7i.large"), "over-full in cpu"),
        (also_offering("c7i.xlarge", ZONES[0]), "selector does not match"),
        (also_offering("m7g.xlarge"), "does not allow it"),
        (also_offering("c7i.xlarge", capacity_type="spot"), "does not allow it"),
        (also_offering("r7i.xlarge", discount=0.1), "at that price"),
        (also_offering("c7i.4xlarge"), "cpu limit of default"),
        ({"launch": (), "place": (Placement("full", NEW.pods),)}, "over-full in cpu"),
        ({"launch": (), "place": (Placement("elsewhere", NEW.pods),)}, "keep a pod off"),
        (removing("full", Reason.EMPTY), "is not empty"),
        (removing("elsewhere", Reason.EMPTY), "not Joiner's"),
        (removing("full", Reason.UNDERUTILIZED), "default/resident would have nowhere to go"),
    ],
)
def test_a_damaged_plan_is_rejected(damage, complaint):
    with pytest.raises(PlanRejectedError, match=complaint):
        validate_removals(SNAPSHOT, validate_launches(scenario_of(SNAPSHOT), replace(PLAN, **damage)))
