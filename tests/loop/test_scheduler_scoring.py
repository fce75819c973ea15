"""The scheduler's scoring strategy, from EKS's DescribeCluster to a plan's snapshot."""

import pytest

from joiner.aws import eks
from joiner.model.config.cluster import Scoring
from joiner.planning import planner
from tests import documents as d

WEIGHTED = {"type": "MostAllocated", "resources": [{"name": "cpu", "weight": 3}, {"name": "nvidia.com/gpu"}]}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, Scoring()),
        ({"nodeResourcesFit": {"scoringStrategy": {"type": "MostAllocated"}}}, Scoring(most_allocated=True)),
    ],
)
def test_what_eks_leaves_out_has_the_schedulers_default(loop, config, expected):
    loop.start(refresh=False)
    loop.box.account.described = {"kubeSchedulerConfig": config}

    assert eks.describe(loop.box.aws, loop.box.config.cluster.name).scoring == expected


def test_the_sandboxs_eks_reports_the_strategy_that_its_scheduler_was_started_with(loop):
    try:
        loop.start(d.cluster(scheduler={"scoring": "MostAllocated"}), refresh=False)

        assert eks.describe(loop.box.aws, "test").scoring == Scoring(most_allocated=True)
    finally:
        loop.box.plane.use_scoring(Scoring())


def test_a_plan_uses_the_strategy_that_eks_reports_and_not_the_manifests(loop, monkeypatch):
    loop.start(d.cluster(scheduler={"scoring": "LeastAllocated"}), refresh=False)
    loop.box.account.described = {"kubeSchedulerConfig": {"nodeResourcesFit": {"scoringStrategy": WEIGHTED}}}
    seen, plan_launches = set(), planner.plan_launches

    def noting(snapshot, *arguments, **options):
        seen.add(snapshot.cluster.scoring)
        return plan_launches(snapshot, *arguments, **options)

    monkeypatch.setattr(planner, "plan_launches", noting)
    loop.box.tick("consolidate")
    loop.run_fleet(d.pod("a"), pods=1)

    assert seen == {Scoring(True, (("cpu", 3), ("nvidia.com/gpu", 1)))}
