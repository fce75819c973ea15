"""The runbooks of docs/runbooks.md, step by step, with what `kubectl describe` and `joiner` show at each."""

import json

from tests.documents import as_yaml, cluster, deployment, node_class, node_pool, pod_budget, pod_term, required

APART = {"affinity": required("podAntiAffinity", pod_term("web"))}
ONE_AT_A_TIME = node_pool(disruption={"budgets": [{"nodes": "1"}]})


def as_json(command, *arguments):
    result = command(*arguments, "-o", "json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def messages(loop, reason, name):
    return [each["message"] for each in loop.events(reason) if each["involvedObject"]["name"] == name]


def diff(loop, command, folder, base, head):
    for name, documents in (("base", base), ("head", head)):
        (folder / f"{name}.yaml").write_text(as_yaml(*documents))
    paths = (str(folder / "base.yaml"), str(folder / "head.yaml"))
    return as_json(command, "diff", *paths, "--kubeconfig", str(loop.box.plane.kubeconfig))


def pinned(release):
    return node_class(amiSelectorTerms=[{"alias": f"al2023@{release}"}])


def test_a_pending_pod(loop, command):
    loop.start(node_pool(limits={"cpu": 2}))
    loop.submit(deployment("web", 1, "3"), pending=1)
    loop.minute()
    name = loop.kube.pods()[0]["metadata"]["name"]

    assert "LimitReached" in messages(loop, "FailedScheduling", name)[0]
    assert command("explain", name, "-n", "default").stdout.startswith(f"default/{name} waits (LimitReached)")

    loop.redeploy(node_pool(limits={"cpu": 100}))
    loop.minutes_until(loop.running)
    assert [each["event"] for each in as_json(command, "history", name)["events"]] == ["Launched"]


def test_a_node_that_will_not_go(loop, command):
    loop.start()
    loop.run_fleet(deployment("db", 1), pods=1)
    loop.apply(pod_budget("db", "keep-db", maxUnavailable=0))
    loop.wait(lambda: loop.kube.items("/apis/policy/v1/poddisruptionbudgets")[0]["status"]["expectedPods"])
    (old,), pod = loop.alive(), loop.running()[0]["metadata"]["name"]
    loop.redeploy(node_pool(), node_class(tags={"new": "yes"}))
    loop.minute()

    assert "tags changed in pool default" in messages(loop, "Drifted", old.hostname)[0]
    assert "default/keep-db allows no disruption" in messages(loop, "DisruptionBlocked", old.hostname)[0]
    assert "stays (PodDisruptionBudget)" in command("explain", old.hostname).stdout

    loop.kube.call("DELETE", f"/api/v1/nodes/{old.hostname}")
    loop.minutes_until(lambda: messages(loop, "DrainWaiting", old.hostname))
    for text in (messages(loop, "DrainWaiting", old.hostname)[0], command("explain", old.hostname).stdout):
        assert f"refuses to let default/{pod} go: The disruption budget keep-db needs 1 healthy pods" in text

    loop.kube.patch("/apis/policy/v1/namespaces/default/poddisruptionbudgets/keep-db", {"spec": {"maxUnavailable": 1}})
    loop.minutes_until(lambda: old.ended_at and loop.is_at_rest())
    assert "has gone (NodeDeleted)" in command("explain", old.hostname).stdout
    assert messages(loop, "Evicted", pod) == [
        f"Joiner evicted this pod from {old.hostname} (NodeDeleted: someone deleted its Node)"
    ]


def test_an_ami_roll(loop, command, tmp_path):
    base, head = [ONE_AT_A_TIME, pinned("v20250101")], [ONE_AT_A_TIME, pinned("v20250202")]
    loop.start(*base)
    loop.run_fleet(deployment("web", 2, **APART), pods=2)
    loop.minute()
    old, pod = loop.alive(), loop.running()[0]["metadata"]["name"]
    (old_image,) = {node["image"] for node in as_json(command, "status")["nodes"]}

    report = diff(loop, command, tmp_path, base, head)
    assert sorted(each["node"] for each in report["drifted"]) == sorted(machine.hostname for machine in old)
    assert (report["podsRestarted"], report["unschedulable"]) == (2, [])

    loop.redeploy(*head)
    loop.clock.jump(60)
    loop.box.tick("consolidate")
    (pool,) = as_json(command, "status")["pools"]
    assert pool["rollout"] == {"upToDate": 0, "drifted": 2, "leaving": 1, "waiting": {"Budget": 1}}
    assert "0 node(s) up to date, 2 drifted: 1 leaving, 1 waiting (Budget)" in command("status").stdout

    loop.minutes_until(lambda: all(machine.ended_at for machine in old) and loop.is_at_rest())
    loop.minute()
    status = as_json(command, "status")
    (new_image,) = {node["image"] for node in status["nodes"]}
    assert (status["pools"][0]["rollout"], new_image != old_image) == (None, True)
    assert f"(Drifted: it has drifted: its image is {old_image}" in messages(loop, "Evicted", pod)[0]
    removed = [each for each in as_json(command, "history", "--since", "1d")["events"] if each["event"] == "Removed"]
    assert [each["reason"] for each in removed] == ["Drifted"] * 2


def test_a_kubernetes_upgrade(loop, command, tmp_path):
    base, head = ([cluster(kubernetesVersion=version), ONE_AT_A_TIME, node_class()] for version in ("1.32", "1.33"))
    loop.start(*base)
    loop.run_fleet(deployment("web", 1), pods=1)
    (old,) = loop.alive()

    (drifted,) = diff(loop, command, tmp_path, base, head)["drifted"]
    assert drifted["reason"] == "its AMI is for Kubernetes 1.32, and is replaced once the control plane has 1.33"

    command("pause", "--reason", "upgrade to 1.33")
    loop.box.aws.call("eks", "update_cluster_version", name="test", version="1.33")
    loop.redeploy(*head)
    loop.minute()
    status = as_json(command, "status")
    assert status["pools"][0]["rollout"]["waiting"] == {"Paused": 1}
    assert [node["kubeletVersion"] for node in status["nodes"]] == ["v1.32.0"]

    command("resume")
    loop.minutes_until(lambda: old.ended_at and loop.is_at_rest())
    loop.minute()
    assert [node["kubeletVersion"] for node in as_json(command, "status")["nodes"]] == ["v1.33.0"]
    assert diff(loop, command, tmp_path, base, head)["drifted"] == []
