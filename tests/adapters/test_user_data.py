"""User data, read back by the standard library's parsers and by a real shell."""

import email
import gzip
import hashlib
import json
import subprocess
import tomllib

import pytest
from msgspec.structs import replace

from joiner.bootstrap import user_data
from joiner.bootstrap.node import UserDataError
from joiner.model import allocatable
from joiner.model.config.cluster import ControlPlane
from tests.documents import all_types, cluster, node_class, node_pool, read, snapshot_of

PLANE = ControlPlane("prod", "https://api.example", "Q0E=", "172.20.0.0/16", "1.32")
LABELS = {"on": "true", "example.com/version": "1.10", "node-role.kubernetes.io/web": "x"}
TAINTS = [{"key": "example.com/a", "value": "007", "effect": "NoSchedule"}, {"key": "bare", "effect": "NoExecute"}]
KUBELET = {
    "clusterDNS": ["10.0.1.100"],
    "maxPods": 20,
    "podsPerCore": 4,
    "systemReserved": {"cpu": "100m"},
    "kubeReserved": {"memory": "1Gi"},
    "evictionHard": {"memory.available": "5%"},
    "evictionSoft": {"memory.available": "500Mi"},
    "evictionSoftGracePeriod": {"memory.available": "1m30s"},
    "evictionMaxPodGracePeriod": 60,
    "imageGCHighThresholdPercent": 70,
    "imageGCLowThresholdPercent": 50,
    "cpuCFSQuota": False,
}
ALL_THRESHOLDS = {"memory.available": "5%", "nodefs.available": "10%", "nodefs.inodesFree": "5%"}
NODE_LABELS = "example.com/version=1.10,karpenter.k8s.aws/ec2nodeclass=default,karpenter.sh/nodepool=default,on=true"
FLAGS = [
    f"--node-labels={NODE_LABELS}",
    "--register-with-taints=example.com/a=007:NoSchedule,bare:NoExecute,karpenter.sh/unregistered:NoExecute",
    *("--max-pods=16", "--pods-per-core=4", "--system-reserved=cpu=100m"),
    "--kube-reserved=cpu=80m,ephemeral-storage=1Gi,memory=1Gi",
    "--eviction-hard=memory.available<5%,nodefs.available<10%,nodefs.inodesFree<5%",
    *("--eviction-soft=memory.available<500Mi", "--eviction-soft-grace-period=memory.available=1m30s"),
    *("--eviction-max-pod-grace-period=60", "--image-gc-high-threshold=70", "--image-gc-low-threshold=50"),
    "--cpu-cfs-quota=false",
]


def render(alias, own="", plane=PLANE, kubelet=KUBELET, **spec):
    documents = [cluster(kubernetesVersion="1.32"), node_pool(labels=LABELS, template={"taints": TAINTS})]
    documents.append(node_class(amiSelectorTerms=[{"alias": f"{alias}@latest"}], kubelet=kubelet, userData=own, **spec))
    node_template = snapshot_of(*documents).node_templates["default"]
    settings = allocatable.kubelet_settings(node_template.node_class, all_types()["m7i.xlarge"], node_template.cluster)
    return user_data.render(node_template, {}, settings, plane, own)


def parts(data):
    return [
        (part.get_content_type(), part.get_payload(decode=True).decode())
        for part in email.message_from_bytes(data).get_payload()
    ]


def bootstrap_arguments(data):
    script = parts(data)[-1][1].replace("/etc/eks/bootstrap.sh", r"printf '%s\0'")
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.split("\0")[:-1]


def test_al2023_gets_every_kubelet_setting_in_a_node_config():
    ((kind, text),) = parts(render("al2023", kubelet=KUBELET | {"registryPullQPS": 20}, instanceStorePolicy="RAID0"))

    taints = [*TAINTS, {"key": "karpenter.sh/unregistered", "effect": "NoExecute"}]
    assert kind == "application/node.eks.aws"
    assert json.loads(text)["spec"] == {
        "cluster": {
            "name": "prod",
            "apiServerEndpoint": "https://api.example",
            "certificateAuthority": "Q0E=",
            "cidr": "172.20.0.0/16",
        },
        "instance": {"localStorage": {"strategy": "RAID0"}},
        "kubelet": {
            "flags": [f"--node-labels={NODE_LABELS}"],
            "config": KUBELET
            | {"maxPods": 16, "evictionHard": ALL_THRESHOLDS, "registryPullQPS": 20, "registerWithTaints": taints},
        },
    }


def test_al2_passes_every_value_through_a_real_shell_as_text():
    hostile = replace(PLANE, name="a b'$(false)`false`;\"")

    name, *words = bootstrap_arguments(render("al2", plane=hostile))

    options = dict(zip(words[::2], words[1::2], strict=True))
    assert name == hostile.name
    assert options.pop("--kubelet-extra-args").split() == FLAGS
    assert options == {
        "--apiserver-endpoint": "https://api.example",
        "--b64-cluster-ca": "Q0E=",
        "--dns-cluster-ip": "10.0.1.100",
        "--use-max-pods": "false",
    }


def test_al2_is_told_of_an_ipv6_cluster():
    words = bootstrap_arguments(render("al2", plane=replace(PLANE, service_cidr="fd30:1c53::/108"), kubelet={}))

    assert words[words.index("--dns-cluster-ip") + 1] == "fd30:1c53::a"
    assert words[-4:] == ["--ip-family", "ipv6", "--service-ipv6-cidr", "fd30:1c53::/108"]


def test_bottlerocket_settings_are_laid_over_the_users_own():
    own = (
        '[settings.kubernetes]\ncluster-name = "other"\nregistry-qps = 20\nnode-labels = {mine = "x"}\n'
        "[settings.host-containers.admin]\nenabled = true\n"
    )

    settings = tomllib.loads(render("bottlerocket", own).decode())["settings"]

    assert settings["host-containers"] == {"admin": {"enabled": True}}
    assert settings["kubernetes"] == {
        "cluster-name": "prod",
        "api-server": "https://api.example",
        "cluster-certificate": "Q0E=",
        "registry-qps": 20,
        "cluster-dns-ip": "10.0.1.100",
        "max-pods": 20,
        "cpu-cfs-quota-enforced": False,
        "node-labels": {"mine": "x"} | dict(pair.split("=") for pair in NODE_LABELS.split(",")),
        "node-taints": {
            "example.com/a": ["007:NoSchedule"],
            "bare": [":NoExecute"],
            "karpenter.sh/unregistered": [":NoExecute"],
        },
        "system-reserved": {"cpu": "100m"},
        "kube-reserved": {"memory": "1Gi"},
        "eviction-hard": ALL_THRESHOLDS,
        "eviction-soft": KUBELET["evictionSoft"],
        "eviction-soft-grace-period": KUBELET["evictionSoftGracePeriod"],
        "eviction-max-pod-grace-period": 60,
        "image-gc-high-threshold-percent": "70",
        "image-gc-low-threshold-percent": "50",
    }


def test_windows_runs_the_users_commands_and_then_bootstraps_with_literal_strings():
    lines = (
        render("windows2022", "<powershell>\nWrite-Host hi\n</powershell>", replace(PLANE, name="it's $x"))
        .decode()
        .split("\n")
    )

    assert (lines[0], lines[1], lines[3:]) == ("<powershell>", "Write-Host hi", ["</powershell>"])
    assert "-EKSClusterName 'it''s $x' " in lines[2]
    assert lines[2].endswith(f"-KubeletExtraArgs '{' '.join(FLAGS)}'")


def test_windows_is_told_the_service_range_which_it_would_otherwise_guess():
    script = render("windows2022", plane=replace(PLANE, service_cidr="192.168.64.0/20"), kubelet={}).decode()

    assert "-ServiceCIDR '192.168.64.0/20' " in script
    assert "-DNSClusterIP '192.168.64.10' " in script


def test_custom_user_data_passes_through_untouched():
    assert render("al2023", "anything\r\nat all", amiFamily="Custom") == b"anything\r\nat all"


NODE_CONFIG = "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec: {containerd: {config: x}}\n"
ARCHIVE = (
    f'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="//"\n\n--//\n'
    f"Content-Type: text/x-shellscript\nContent-Transfer-Encoding: base64\n\nIyEvYmluL3No\n--//\n"
    f"Content-Type: application/node.eks.aws\n\n{NODE_CONFIG}\n--//--\n"
)


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("#!/bin/sh\necho héllo ${HOME}\n", [("text/x-shellscript", "#!/bin/sh\necho héllo ${HOME}\n")]),
        ("echo note: hi", [("text/x-shellscript", "#!/bin/bash\necho note: hi")]),
        (
            f"cat > /tmp/x <<E\n{NODE_CONFIG}E",
            [("text/x-shellscript", f"#!/bin/bash\ncat > /tmp/x <<E\n{NODE_CONFIG}E")],
        ),
        ("#cloud-config\npackages: [jq]", [("text/cloud-config", "#cloud-config\npackages: [jq]")]),
        (NODE_CONFIG, [("application/node.eks.aws", NODE_CONFIG)]),
        (ARCHIVE, [("text/x-shellscript", "#!/bin/sh"), ("application/node.eks.aws", NODE_CONFIG)]),
    ],
)
def test_the_users_own_parts_come_first_and_unchanged(own, expected):
    assert parts(render("al2023", own))[:-1] == expected


def test_user_data_that_only_fits_compressed_is_compressed():
    own = "#!/bin/sh\n" + "echo hello\n" * 1480

    data = render("al2023", own)

    assert len(data) <= 16384
    assert parts(gzip.decompress(data))[0][1] == own


def test_user_data_that_cannot_fit_is_refused_by_validation_and_at_launch():
    own = hashlib.shake_128(b"").hexdigest(8000)

    with pytest.raises(Exception, match=r"spec\.userData: with Joiner's own part it comes to"):
        render("windows2022", own)
    with pytest.raises(UserDataError, match="16 KB"):
        render("windows2022", own[:9000], replace(PLANE, certificate_authority="A" * 9000))


def test_reservations_made_in_user_data_are_planned_for_and_the_class_wins():
    own = NODE_CONFIG.replace(
        "{containerd: {config: x}}", "{kubelet: {config: {kubeReserved: {cpu: 900m, memory: 2Gi}, maxPods: 3}}}"
    )

    manifests = read(node_class(userData=own, kubelet={"kubeReserved": {"memory": "1Gi"}}))

    assert manifests.config.classes["default"].kubelet.kube_reserved == {"cpu": "900m", "memory": "1Gi"}
    assert ["set kubelet.maxPods" in each.message for each in manifests.findings] == [True]
