"""User data for Bottlerocket, which takes settings in TOML."""

import tomllib
from collections import defaultdict
from typing import Any

import tomli_w

from joiner.bootstrap.node import NodeSetup, UserDataError

_EPHEMERAL_STORAGE_COMMAND = ["apiclient", "ephemeral-storage"]
# The directories that move to the instance store, with instanceStorePolicy: RAID0.
_POD_DIRECTORIES = ["/var/lib/containerd", "/var/lib/kubelet", "/var/log/pods"]


def render(setup: NodeSetup) -> str:
    """Returns the node class's userData with Joiner's settings merged in. Joiner's settings win."""
    document = parse(setup.custom_user_data)
    kubernetes = table(document, "settings", "kubernetes")
    _replace_settings(kubernetes, setup)
    _merge_tables(kubernetes, setup)
    if setup.instance_store_raid:
        commands = [
            [*_EPHEMERAL_STORAGE_COMMAND, "init"],
            [*_EPHEMERAL_STORAGE_COMMAND, "bind", "--dirs", *_POD_DIRECTORIES],
        ]
        mount_step = {"commands": commands, "essential": True, "mode": "always"}
        table(document, "settings", "bootstrap-commands")["000-mount-instance-storage"] = mount_step
    return tomli_w.dumps(document)


def parse(user_data: str) -> dict[str, Any]:
    """Parses a node class's userData. Raises UserDataError unless it is TOML with every key under [settings]."""
    try:
        document = tomllib.loads(user_data)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Only the position is reported, because the rest of the parser's message can quote the user data.
        position = str(error).rpartition("(at ")[2].removesuffix(")")
        raise UserDataError(f"Bottlerocket takes TOML, and this is not valid at its {position}; correct it") from None
    if document.keys() - {"settings"}:
        raise UserDataError("Bottlerocket takes only [settings] tables; put every key under one")
    return document


def table(parent: dict[str, Any], *path: str) -> dict[str, Any]:
    """Returns the TOML table at `path` under `parent`, and creates any table on the way that is missing."""
    for name in path:
        parent = parent.setdefault(name, {})
        if not isinstance(parent, dict):
            raise UserDataError(f"{name} must be a TOML table; write it under a [heading]")
    return parent


def _replace_settings(kubernetes: dict[str, Any], setup: NodeSetup) -> None:
    """Writes the keys of [settings.kubernetes] whose values replace the user's values whole."""
    control_plane = setup.control_plane
    kubelet = setup.kubelet
    taints = defaultdict(list)
    for taint in setup.taints:
        taints[taint.key].append(f"{taint.value}:{taint.effect}")
    keeps_user_dns = "cluster-dns-ip" in kubernetes and not kubelet.cluster_dns
    # A value of None leaves the user's setting, or Bottlerocket's default, in place.
    settings = {
        "cluster-name": control_plane.name,
        "api-server": control_plane.endpoint,
        "cluster-certificate": control_plane.certificate_authority,
        "cluster-dns-ip": None if keeps_user_dns else setup.dns_address,
        "max-pods": kubelet.max_pods,
        "node-taints": dict(taints),
        "eviction-max-pod-grace-period": kubelet.eviction_max_pod_grace_period,
        # Every Bottlerocket release takes these two as strings. Only later releases take numbers.
        "image-gc-high-threshold-percent": None if kubelet.image_gc_high is None else str(kubelet.image_gc_high),
        "image-gc-low-threshold-percent": None if kubelet.image_gc_low is None else str(kubelet.image_gc_low),
        "cpu-cfs-quota-enforced": kubelet.cpu_cfs_quota,
    }
    kubernetes.update({name: value for name, value in settings.items() if value is not None})


def _merge_tables(kubernetes: dict[str, Any], setup: NodeSetup) -> None:
    """Writes the tables under [settings.kubernetes] that are merged with the user's tables key by key."""
    kubelet = setup.kubelet
    tables = {
        "node-labels": setup.labels,
        "system-reserved": kubelet.system_reserved,
        "kube-reserved": kubelet.kube_reserved,
        "eviction-hard": kubelet.eviction_hard,
        "eviction-soft": kubelet.eviction_soft,
        "eviction-soft-grace-period": kubelet.eviction_soft_grace_period,
    }
    for name, values in tables.items():
        if values:
            table(kubernetes, name).update(sorted(values.items()))
