from joiner.model.events import PODS_UNSCHEDULABLE
from joiner.workflows.triggers.coalescer import Coalescer


def test_the_first_of_ten_thousand_pods_leaves_at_once_and_the_burst_is_a_few_events():
    coalescer, sent = Coalescer("watch"), []
    for index in range(10_000):
        now = 100 + index / 500
        coalescer.add((PODS_UNSCHEDULABLE, f"default/web-{index}"))
        sent += [(now, detail) for detail in coalescer.take(now).values()]
    sent += [(130, detail) for detail in coalescer.take(130).values()]

    assert sent[0] == (100, {"feeder": "watch", "count": 1, "names": ["default/web-0"]})
    assert len(sent) == 6
    assert sum(detail["count"] for _, detail in sent) == 10_000
    assert max(len(detail["names"]) for _, detail in sent) == 20


def test_pods_that_stay_pending_do_not_delay_the_event_for_a_new_pod():
    coalescer = Coalescer("watch")
    for second in range(100, 120):
        coalescer.add((PODS_UNSCHEDULABLE, "default/old"))
        coalescer.take(second)

    coalescer.add((PODS_UNSCHEDULABLE, "default/new"))

    assert coalescer.take(119.5)[PODS_UNSCHEDULABLE]["names"] == ["default/new"]
