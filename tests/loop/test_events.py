"""What reaches the bus, the logs and the table; and what a bad event does."""

import json

import msgspec
import pytest

from joiner_sandbox import audit_feed
from tests.documents import cluster, container, deployment, node_class

SECRET = "hunter2-do-not-leak"
ENVELOPE = {
    "source": "aws.ec2",
    "detail-type": "EC2 Spot Instance Interruption Warning",
    "time": "2027-01-01T00:00:00Z",
}
MALFORMED = [
    None,
    SECRET,
    [SECRET],
    {"detail": SECRET},
    ENVELOPE | {"detail": {"instance-id": SECRET}},
    ENVELOPE | {"detail": {"instance-id": "*"}},
    ENVELOPE | {"detail": {}},
    ENVELOPE | {"detail": {"instance-id": "i-0123456789abcdef0"}, "time": SECRET},
    ENVELOPE | {"detail": {}, "source": "joiner", "detail-type": SECRET},
    {"awslogs": {"data": SECRET}},
    {"awslogs": {"data": "H4sIAAAAAAAA"}},
]


@pytest.mark.parametrize("function", ["provision", "interrupt", "consolidate", "watch", "audit"])
def test_a_malformed_event_is_logged_and_counted_and_changes_nothing(loop, function):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)

    with loop.recording() as calls:
        for payload in MALFORMED:
            loop.lambdas.invoke(function, payload)

    assert calls == []
    assert len(loop.lambdas.logs("Malformed event")) == sum(loop.lambdas.metric("MalformedEvents")) == len(MALFORMED)
    assert SECRET not in json.dumps(loop.lambdas.output)


def test_a_cut_audit_record_does_not_lose_the_rest_of_its_batch(loop):
    loop.start()
    only_metadata = {
        "verb": "patch",
        "objectRef": {"resource": "pods", "subresource": "status", "namespace": "a", "name": "b"},
    }

    loop.lambdas.invoke("audit", audit_feed.payload("test", ['{"verb": "patch", "obj', json.dumps(only_metadata)], 0))
    loop.lambdas.invoke("audit", audit_feed.payload("test", ["checking health"], 0, "CONTROL_MESSAGE"))

    assert [event["detail"]["names"] for event in loop.box.bus.archive] == [["a/b"]]
    assert loop.lambdas.metric("MalformedEvents") == [1]


def test_no_secret_reaches_an_event_a_log_or_the_table(loop):
    loop.start(cluster(triggers=["watch", "audit"]), node_class(userData=f"#!/bin/sh\necho {SECRET}"))
    loop.watch()
    secretive = container(env=[{"name": "PASSWORD", "value": SECRET}], args=[SECRET])
    states = []
    loop.on_call("ec2.CreateFleet", lambda _: states.append(loop.box.state()))
    loop.apply(deployment("web", 2, annotations={"example.com/token": SECRET}, containers=[secretive]))

    loop.settle(lambda: len(loop.running()) == 2)

    assert SECRET in loop.box.plane.audit_log.read_text()
    assert SECRET.encode() not in msgspec.json.encode(
        [loop.box.bus.archive, loop.lambdas.output, states, loop.box.state()]
    )


def test_a_burst_of_pods_is_a_few_events(loop):
    loop.start()
    loop.watch()

    loop.submit(deployment("web", 150, "10m", "10Mi"), pending=150)
    loop.wait(lambda: sum(event["detail"]["count"] for event in loop.box.bus.archive) >= 150)

    assert len(loop.box.bus.archive) <= 8


def test_the_watch_ends_by_itself_and_recovers_from_a_broken_connection(loop):
    loop.start()
    loop.time_out("WATCH /api/v1/nodes")
    thread = loop.in_background("watch")
    loop.wait(lambda: loop.lambdas.logs("Watching"))
    loop.apply(deployment("web", 1))
    loop.wait(lambda: loop.box.bus.archive)

    loop.clock.jump(62)
    thread.join()

    assert len(loop.lambdas.logs("Watch broken")) == 1


def test_the_api_server_holds_each_function_to_its_role(loop):
    from joiner.aws import eks
    from joiner.kube.transport import HttpTransport, KubeError

    loop.start()

    def status(function, path, cluster_name="test"):
        aws = loop.lambdas.aws(function, loop.box.region)
        try:
            HttpTransport(lambda: eks.describe(aws, "test"), lambda: eks.token(aws, cluster_name)).request("GET", path)
        except KubeError as error:
            return error.status
        return 200

    assert status("provision", "/apis/apps/v1/daemonsets") == 200
    assert status("provision", "/api/v1/secrets") == 403
    assert status("watch", "/apis/apps/v1/daemonsets") == 403
    assert status("audit", "/api/v1/pods") == 401
    assert status("provision", "/api/v1/pods", "another-cluster") == 401
