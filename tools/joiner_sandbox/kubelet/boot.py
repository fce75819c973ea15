"""Reads user data as each operating system does. It shares no code with what writes user data, and runs no script."""

import contextlib
import email
import gzip
import re
import shlex
import tomllib
from dataclasses import dataclass, field
from typing import Any

import yaml

_MAP_FLAGS = {
    "--kube-reserved": "kubeReserved",
    "--system-reserved": "systemReserved",
    "--eviction-hard": "evictionHard",
}
_NUMBER_FLAGS = {"--max-pods": "maxPods", "--pods-per-core": "podsPerCore"}
_EXPECTED = {
    "AL2023": "NodeConfig with the cluster's details",
    "AL2": "line that calls /etc/eks/bootstrap.sh",
    "Bottlerocket": "[settings.kubernetes] table",
    "Windows": "call to Start-EKSBootstrap.ps1",
}
_SETTABLE = re.compile(
    r"(.*\.)?(kubelet|node)\.kubernetes\.io/.*|(beta\.)?kubernetes\.io/(hostname|arch|os|instance-type)"
    r"|(topology|failure-domain\.beta)\.kubernetes\.io/(zone|region)"
)


class BootError(Exception):
    """The instance runs, but its kubelet never starts."""


@dataclass
class Boot:
    system: str
    cluster: tuple[str, str | None, str | None]  # name, endpoint and authority; None where the node asks EKS
    config: dict[str, Any] = field(default_factory=dict)  # as in KubeletConfiguration
    labels: dict[str, str] = field(default_factory=dict)
    raid: bool = False


def read(system: str, user_data: bytes) -> Boot:
    readers = {"AL2023": _nodeadm, "AL2": _bootstrap_script, "Bottlerocket": _bottlerocket, "Windows": _powershell}
    text = (gzip.decompress(user_data) if user_data.startswith(b"\x1f\x8b") else user_data).decode()
    for name in [system] if system in readers else readers:
        with contextlib.suppress(KeyError, TypeError, ValueError, IndexError, yaml.YAMLError):
            boot = readers[name](text)
            for key in boot.labels:
                if re.match(r"([^/]*\.)?(kubernetes|k8s)\.io/", key) and not _SETTABLE.fullmatch(key):
                    raise BootError(f"the kubelet may not set the label {key}")
            return boot
    raise BootError(f"the sandbox finds no {_EXPECTED.get(system, ' or '.join(_EXPECTED.values()))} in the user data")


def _parts(text: str, content_type: str) -> list[str]:
    message = email.message_from_bytes(text.encode())
    if not message.is_multipart():
        return [text]
    payloads = (part.get_payload(decode=True) for part in message.walk() if part.get_content_type() == content_type)
    return [payload.decode() for payload in payloads if isinstance(payload, bytes)]


def _nodeadm(text: str) -> Boot:
    spec: dict[str, Any] = {}
    flags = []
    for part in _parts(text, "application/node.eks.aws"):
        document = yaml.safe_load(part)
        if (document["apiVersion"], document["kind"]) != ("node.eks.aws/v1alpha1", "NodeConfig"):
            raise ValueError
        spec = _merged(spec, document["spec"])
        flags += document["spec"].get("kubelet", {}).get("flags", [])
    cluster = spec["cluster"]
    if not cluster["cidr"]:
        raise ValueError
    boot = Boot("AL2023", (cluster["name"], cluster["apiServerEndpoint"], cluster["certificateAuthority"]))
    boot.config = spec.get("kubelet", {}).get("config", {})
    boot.raid = spec.get("instance", {}).get("localStorage", {}).get("strategy") == "RAID0"
    return _with_flags(boot, " ".join(flags))


def _bootstrap_script(text: str) -> Boot:
    lines = [line for part in _parts(text, "text/x-shellscript") for line in part.replace("\\\n", " ").split("\n")]
    _, name, *words = shlex.split([line for line in lines if line.strip().startswith("/etc/eks/bootstrap.sh")][-1])
    options = dict(zip(words[::2], words[1::2], strict=True))
    boot = Boot("AL2", (name, options.get("--apiserver-endpoint"), options.get("--b64-cluster-ca")))
    boot.raid = options.get("--local-disks") == "raid0"
    return _with_flags(boot, options.get("--kubelet-extra-args", ""))


def _bottlerocket(text: str) -> Boot:
    everything = tomllib.loads(text)["settings"]
    settings = everything["kubernetes"]
    boot = Boot("Bottlerocket", (settings["cluster-name"], settings["api-server"], settings["cluster-certificate"]))
    boot.labels = settings.get("node-labels", {})
    boot.config = {
        name: settings[flag[2:]]
        for flag, name in (_MAP_FLAGS | {"--max-pods": "maxPods"}).items()
        if flag[2:] in settings
    }
    taints = [f"{key}={entry}" for key, entries in settings.get("node-taints", {}).items() for entry in entries]
    boot.config["registerWithTaints"] = list(map(_taint, taints))
    commands = [command for step in everything.get("bootstrap-commands", {}).values() for command in step["commands"]]
    boot.raid = ["apiclient", "ephemeral-storage", "init"] in commands
    return boot


def _powershell(text: str) -> Boot:
    if not (text.startswith("<powershell>") and text.rstrip().endswith("</powershell>")):
        raise ValueError
    call = [line for line in text.split("\n") if "-EKSClusterName" in line][-1]
    options = {name: value.replace("''", "'") for name, value in re.findall(r"-(\w+) '((?:[^']|'')*)'", call)}
    boot = Boot("Windows", (options["EKSClusterName"], options["APIServerEndpoint"], options["Base64ClusterCA"]))
    return _with_flags(boot, options.get("KubeletExtraArgs", ""))


def _with_flags(boot: Boot, flags: str) -> Boot:
    """A flag replaces the whole of its field in the configuration."""
    for word in shlex.split(flags):
        flag, _, value = word.partition("=")
        items = [item for item in value.split(",") if item]
        if flag == "--node-labels":
            boot.labels |= dict(item.split("=") for item in items)
        elif flag == "--register-with-taints":
            boot.config["registerWithTaints"] = list(map(_taint, items))
        elif flag in _NUMBER_FLAGS:
            boot.config[_NUMBER_FLAGS[flag]] = int(value)
        elif flag in _MAP_FLAGS:
            nothing = dict.fromkeys(("cpu", "memory", "ephemeral-storage"), "0") if "reserved" in flag else {}
            boot.config[_MAP_FLAGS[flag]] = nothing | dict(re.split("[=<]", item) for item in items)
    return boot


def _taint(text: str) -> dict[str, str]:
    pair, effect = text.split(":")
    key, _, value = pair.partition("=")
    return {"key": key, "value": value, "effect": effect}


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    nested = {
        key: _merged(earlier[key], value) for key, value in later.items() if isinstance(value, dict) and key in earlier
    }
    return earlier | later | nested
