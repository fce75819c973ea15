"""Inputs that multiply the planner's work: many selectors, pools, volumes, reasons or attempts.

Each function returns manifests and Kubernetes objects. The count is an argument, so that tests can use a smaller one.
"""

import random
from typing import Any

from joiner.model.k8s import labels
from joiner_local.bundled_types import DEFAULT_ZONES

Document = dict[str, Any]

POOL_COUNT = 30
_CPU_SIZES = ("250m", "500m", "1", "2")
_FAMILY = "karpenter.k8s.aws/instance-family"
_CATEGORY = "karpenter.k8s.aws/instance-category"
_RACK = "example.com/rack"
_TEAM = "example.com/team"


def spread_deployments(count: int, cpu_limit: int | None = None) -> list[Document]:
    """Returns Deployments of five replicas, each with a zone spread and a hostname anti-affinity on its own label."""
    pool = _pool("default", limits={"cpu": cpu_limit} if cpu_limit else {})
    deployments = []
    for number in range(count):
        name = f"app-{number}"
        requests = {"cpu": _CPU_SIZES[number % 4], "memory": "512Mi"}
        deployments.append(_deployment(name, 5, requests, **_kept_apart(name)))
    return [pool, *deployments]


def deployments_by_team(count: int) -> list[Document]:
    """Returns Deployments of many sizes, each of which selects and tolerates one team's pool."""
    draw = random.Random(0)
    deployments = [
        _deployment(f"app-{number}", 5, _random_requests(draw), **_in_team(number % POOL_COUNT))
        for number in range(count)
    ]
    return [*_team_pools(), *deployments]


def deployments_over_weighted_pools(count: int) -> list[Document]:
    """Returns Deployments of many sizes that any pool could take. Each pool's limit passes most on to the next."""
    draw = random.Random(0)
    pools = [_pool(f"pool-{number}", weight=100 - number, limits={"cpu": count // 4}) for number in range(POOL_COUNT)]
    return [*pools, *(_deployment(f"app-{number}", 5, _random_requests(draw)) for number in range(count))]


def stateful_sets(pod_count: int) -> list[Document]:
    """Returns the pods of StatefulSets of three replicas that are kept apart, each pod with a claim of its own.

    The claims of every other StatefulSet are bound to zonal volumes. The rest wait for their first consumer.
    """
    draw = random.Random(0)
    storage_class = _object("storage.k8s.io/v1", "StorageClass", "gp3")
    storage_class |= {"provisioner": "ebs.csi.aws.com", "volumeBindingMode": "WaitForFirstConsumer"}
    documents = [_pool("default"), storage_class]
    requests = {}
    for number in range(pod_count):
        set_number, ordinal = divmod(number, 3)
        if ordinal == 0:
            requests = _random_requests(draw)
        owner = f"db-{set_number}"
        claim = f"data-{owner}-{ordinal}"
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
        pod = _object(
            "v1", "Pod", f"{owner}-{ordinal}", spec=_pod_spec(requests, volumes=volumes, **_kept_apart(owner))
        )
        pod["metadata"]["labels"] = {"app": owner}
        pod["metadata"]["ownerReferences"] = [{"kind": "StatefulSet", "name": owner, "controller": True}]
        documents += [pod, *_claim(claim, DEFAULT_ZONES[ordinal] if set_number % 2 else None)]
    return documents


def unservable_pods(count: int) -> list[Document]:
    """Returns pods of distinct shapes that no pool can serve, for five different causes in turn."""
    draw = random.Random(0)
    any_pool = [{"operator": "Exists"}]
    documents = _team_pools()
    for number in range(count):
        requests = _random_requests(draw)
        specs = [
            _pod_spec(requests),  # tolerates no pool's taint
            _pod_spec(requests | {"cpu": str(2000 + number)}, tolerations=any_pool),
            _pod_spec(requests | {"example.com/fpga": "1"}, tolerations=any_pool),
            _pod_spec(requests, tolerations=any_pool, nodeSelector={_TEAM: f"unknown-{number}"}),
            _pod_spec(requests, tolerations=any_pool, nodeSelector={labels.ZONE: "us-east-1z"}),
        ]
        documents.append(_object("v1", "Pod", f"pod-{number}", spec=specs[number % len(specs)]))
    return documents


def few_pods_under_many_policies() -> list[Document]:
    """Returns 20 pods for which limits, priorities, preferences and a spot share each call for further plans."""
    policies = {
        "pools": {
            "spot": {"headroom": [{"replicas": 1, "requests": {"cpu": 1, "memory": "1Gi"}}]},
            "mixed": {"spotPercent": 60, "onDemandFloor": 2},
        },
        "commitments": [{"family": "m7g", "discountPercent": 10}],
    }
    spot_requirements = [
        _one_of(_FAMILY, "m7i", "inf2") | {"minValues": 2},
        _one_of(labels.CAPACITY_TYPE, "spot"),
        _one_of(labels.ZONE, DEFAULT_ZONES[2]),
    ]
    mixed_requirements = [
        _one_of(_FAMILY, "c7i", "m7g"),
        _one_of(labels.CAPACITY_TYPE, "on-demand", "spot"),
        _one_of(_RACK, "a", "b", "c"),
    ]
    soft_taint = {"key": "costly", "effect": "PreferNoSchedule"}
    web = _kept_apart("web")
    web["topologySpreadConstraints"].append(_spread("web", labels.HOSTNAME, "ScheduleAnyway"))
    together = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_term("cache", labels.HOSTNAME)]}}
    small = {"cpu": "200m", "memory": "5Gi"}
    large = {"cpu": "3", "memory": "6Gi"}
    return [
        _object("joiner.dev/v1", "Cluster", "bench", spec=policies),
        _pool("spot", spot_requirements, limits={"nodes": 2}, weight=1),
        _pool("mixed", mixed_requirements, taints=[soft_taint], limits={"cpu": 24}, weight=1),
        _pool("static", [_one_of(_FAMILY, "c7i", "m7i", "r7i")], replicas=1),
        _deployment("web", 7, small, **web),
        _deployment("batch", 5, large),
        _deployment("api", 4, large, priority=1000, topologySpreadConstraints=[_spread("api", labels.HOSTNAME)]),
        _deployment("cache", 4, small, affinity=together, tolerations=[soft_taint]),
    ]


def _team_pools() -> list[Document]:
    pools = []
    for number in range(POOL_COUNT):
        team = f"team-{number}"
        taint = {"key": _TEAM, "value": team, "effect": "NoSchedule"}
        pools.append(_pool(team, node_labels={_TEAM: team}, taints=[taint]))
    return pools


def _in_team(number: int) -> Document:
    team = f"team-{number}"
    return {"nodeSelector": {_TEAM: team}, "tolerations": [{"key": _TEAM, "value": team, "effect": "NoSchedule"}]}


def _pool(
    name: str,
    requirements: list[Document] | None = None,
    node_labels: dict[str, str] | None = None,
    taints: list[Document] | None = None,
    **spec: object,
) -> Document:
    """Returns a NodePool. Without `requirements`, it allows every c, m and r type, both spot and on-demand."""
    wide = [_one_of(_CATEGORY, "c", "m", "r"), _one_of(labels.CAPACITY_TYPE, "on-demand", "spot")]
    node_spec = {
        "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"},
        "requirements": requirements or wide,
        "taints": taints or [],
    }
    template = {"metadata": {"labels": node_labels or {}}, "spec": node_spec}
    return _object("karpenter.sh/v1", "NodePool", name, spec={"template": template, **spec})


def _claim(name: str, zone: str | None) -> list[Document]:
    """Returns a PersistentVolumeClaim and, if it is bound in a zone, its PersistentVolume."""
    spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": "gp3"}
    if zone is None:
        return [_object("v1", "PersistentVolumeClaim", name, spec=spec)]
    volume_spec = {
        "csi": {"driver": "ebs.csi.aws.com", "volumeHandle": name},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [_one_of(labels.ZONE, zone)]}]}},
    }
    return [
        _object("v1", "PersistentVolumeClaim", name, spec=spec | {"volumeName": name}),
        _object("v1", "PersistentVolume", name, spec=volume_spec),
    ]


def _deployment(name: str, replicas: int, requests: dict[str, str], **pod_fields: object) -> Document:
    template = {"metadata": {"labels": {"app": name}}, "spec": _pod_spec(requests, **pod_fields)}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return _object("apps/v1", "Deployment", name, spec=spec)


def _pod_spec(requests: dict[str, str], **fields: object) -> Document:
    return {"containers": [{"name": "app", "image": "pause", "resources": {"requests": requests}}], **fields}


def _random_requests(draw: random.Random) -> dict[str, str]:
    millicores = draw.randrange(100, 2000, 10)
    return {"cpu": f"{millicores}m", "memory": f"{round(millicores * draw.uniform(1, 8))}Mi"}


def _kept_apart(app: str) -> Document:
    """Returns the pod fields that spread an app over zones, and keep its pods on different nodes."""
    terms = [_term(app, labels.HOSTNAME)]
    return {
        "topologySpreadConstraints": [_spread(app, labels.ZONE)],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
    }


def _spread(app: str, key: str, when_unsatisfiable: str = "DoNotSchedule") -> Document:
    return _term(app, key) | {"maxSkew": 1, "whenUnsatisfiable": when_unsatisfiable}


def _term(app: str, key: str) -> Document:
    return {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}


def _one_of(key: str, *values: str) -> Document:
    return {"key": key, "operator": "In", "values": list(values)}


def _object(api_version: str, kind: str, name: str, **fields: object) -> Document:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}
