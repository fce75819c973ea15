"""Bottlerocket: TOML settings, laid over the class's own."""

import tomllib
from collections import defaultdict
from typing import Any

import tomli_w

from joiner.bootstrap.node import NodeSetup, UserDataError

_EPHEMERAL = ["apiclient", "ephemeral-storage"]
_POD_FOLDERS = ["/var/lib/containerd", "/var/lib/kubelet", "/var/log/pods"]


def render(setup: NodeSetup) -> str:
    document = parse(setup.own)
    settings, plane, kubelet = table(document, "settings", "kubernetes"), setup.control_plane, setup.kubelet
    taints = defaultdict(list)
    for taint in setup.taints:
        taints[taint.key].append(f"{taint.value}:{taint.effect}")
    scalars = {
        "cluster-name": plane.name,
        "api-server": plane.endpoint,
        "cluster-certificate": plane.certificate_authority,
        "cluster-dns-ip": setup.dns_address if kubelet.cluster_dns or "cluster-dns-ip" not in settings else None,
        "max-pods": kubelet.max_pods,
        "node-taints": dict(taints),
        "eviction-max-pod-grace-period": kubelet.eviction_max_pod_grace_period,
        # Every release takes these two as text; only later ones take numbers.
        "image-gc-high-threshold-percent": None if kubelet.image_gc_high is None else str(kubelet.image_gc_high),
        "image-gc-low-threshold-percent": None if kubelet.image_gc_low is None else str(kubelet.image_gc_low),
        "cpu-cfs-quota-enforced": kubelet.cpu_cfs_quota,
    }
    settings |= {name: value for name, value in scalars.items() if value is not None}
    maps = {
        "node-labels": setup.labels,
        "system-reserved": kubelet.system_reserved,
        "kube-reserved": kubelet.kube_reserved,
        "eviction-hard": kubelet.eviction_hard,
        "eviction-soft": kubelet.eviction_soft,
        "eviction-soft-grace-period": kubelet.eviction_soft_grace_period,
    }
    for name, values in maps.items():
        if values:
            table(settings, name).update(sorted(values.items()))
    if setup.instance_store_raid:
        commands = [[*_EPHEMERAL, "init"], [*_EPHEMERAL, "bind", "--dirs", *_POD_FOLDERS]]
        step = {"commands": commands, "essential": True, "mode": "always"}
        table(document, "settings", "bootstrap-commands")["000-mount-instance-storage"] = step
    return tomli_w.dumps(document)


def parse(own: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(own)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        position = str(error).rpartition("(at ")[2].removesuffix(")")
        raise UserDataError(f"Bottlerocket takes TOML, and this is not valid at its {position}; correct it") from None
    if document.keys() - {"settings"}:
        raise UserDataError("Bottlerocket takes only [settings] tables; put every key under one")
    return document


def table(parent: dict[str, Any], *path: str) -> dict[str, Any]:
    for name in path:
        parent = parent.setdefault(name, {})
        if not isinstance(parent, dict):
            raise UserDataError(f"{name} must be a TOML table; write it under a [heading]")
    return parent
