"""Draws wide and hostile pods, nodes and PodDisruptionBudgets. The API server decides which of them are valid."""

import json
import string

from joiner.kube.parsing import parse_page
from joiner.model.k8s import labels
from tests.documents import CAPACITY_TYPE, FAMILY, HOSTNAME, ZONE, ZONES, needs

TEAM = "example.com/team"
YEAR_ZERO = "0000-01-01T00:00:00Z"  # Go reads it, and Python does not
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}
NODE_NAMES = ("a", "b", "c", "d" * 63, "e." * 126 + "e")
PRIORITIES = {"odd-lowest": -(2**31), "odd-highest": 10**9}
OVERHEADS = {"odd-light": {"cpu": "1n"}, "odd-heavy": {"memory": "8Ei", "cpu": "1e200"}}
CLAIMS = ("zonal", "exclusive", "missing")

_TYPES = ("m7i.large", "m7i.xlarge", "m7i.4xlarge", "c7i.2xlarge", "g5.xlarge")
_VALUES = {
    ZONE: (*ZONES, "mars-1a"),
    HOSTNAME: NODE_NAMES[:4],
    CAPACITY_TYPE: ("spot", "on-demand", "reserved"),
    FAMILY: ("m7i", "c7i", "g5"),
    TEAM: ("red", "blue", "7"),
    labels.INSTANCE_TYPE: _TYPES,
    labels.NODE_POOL: ("default", "spot", "static", "gone"),
    "karpenter.k8s.aws/instance-cpu": ("2", "4", "016"),
    "kubernetes.io/arch": ("amd64", "arm64"),
    "kubernetes.io/os": ("linux", "windows"),
    "failure-domain.beta.kubernetes.io/zone": ZONES,
    "metadata.name": NODE_NAMES[:2],
    "nobody/has-this": ("x",),
}
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_TAINT_KEYS = (TEAM, "karpenter.sh/disrupted", "karpenter.sh/unregistered", "node.kubernetes.io/unschedulable")
_EXTENDED = ("nvidia.com/gpu", "vpc.amazonaws.com/efa", "vpc.amazonaws.com/pod-eni", "example.com/thing")
_TEXTS = ("", "true", "false", "True", "0", "-5", "+7", "9" * 30, "$(x) y", "é\n\x00", "\ud800", "٣", "a" * 3000)
_DURATIONS = ("0s", "1ns", "1.5h", ".5h", "-1h", "9" * 400 + "h", "1h" * 500, "1e3s")
_TIMES = (
    YEAR_ZERO,
    "0001-01-01T00:00:00Z",
    "1969-12-31T23:59:59Z",
    "9999-12-31T23:59:59Z",
    "9999-12-31T23:59:59-23:00",
)
_RECENT = "2027-01-15T07:00:00Z"


def listed(item_type, *documents):
    """The documents as Joiner decodes them from a page of a list."""
    return parse_page(json.dumps({"metadata": {}, "items": documents}).encode(), item_type).items


def quantity_text(chance):
    """Text in or near the grammar of a quantity. Exponents stay short, as the API server works out the whole power."""

    def digits():
        return "".join(chance.choices("0019" + string.digits, k=chance.choice([0, 1, 1, 1, 2, 3, 10, 19, 40])))

    exponent = chance.choice("eE") + chance.choice(["", "+", "-"]) + digits()[:3]
    suffix = chance.choice(["", "", exponent, exponent, *"numkMGTPE", *(prefix + "i" for prefix in "KMGTPE")])
    text = chance.choice(["", "", "", "", "+", "-"]) + digits() + chance.choice(["", "", "." + digits()]) + suffix
    if chance.random() < 0.1:
        at = chance.randint(0, len(text))
        text = text[:at] + chance.choice(" .+-_iKBx٣") + text[at:]
    return text


class OddObjects:
    """The objects of one seed.

    Each seed has its own shares of odd fields and of bound pods. Otherwise nearly every node would have a pod that
    blocks its removal, and room for the pending pods.
    """

    def __init__(self, chance):
        self.chance = chance
        self.oddness = chance.choice([0.05, 0.15, 0.3])
        self.bound_share = chance.choice([0, 0, 0.5, 1, 1])

    def pick(self, *choices):
        return self.chance.choice(choices)

    def usually(self, ordinary, *odd):
        return self.pick(*odd) if self.chance.random() < self.oddness else ordinary

    def some(self, share=0.5, /, **fields):
        return {name: value for name, value in fields.items() if self.chance.random() < share}

    def several(self, draw, least=0, most=3):
        return [draw() for _ in range(self.chance.randint(least, most))]

    def quantity(self, *ordinary):
        extremes = ("0", "1n", "4Ei", "8Ei", "1e102", "9" * 40, "1e-200", str(2**63), 0.5)
        return self.usually(self.pick(*ordinary), *extremes, quantity_text(self.chance).lstrip("-"))

    def count(self):
        return self.usually(self.pick("1", "2"), "0", "1k", str(2**53), "1e30")

    def int32(self):
        return self.usually(self.pick(1, 2), 3, 1000, 2**31 - 1)

    def time(self):
        return self.usually(_RECENT, None, *_TIMES)

    def value(self, key):
        return self.usually(self.pick(*_VALUES[key]), "", "0", "9" * 18, "9" * 19, "9" * 63, "1e3", "A_b.c")

    def node_labels(self):
        keys = self.several(lambda: self.pick(*_VALUES), 1, 2)
        return {key: self.value(key) for key in keys}

    def node_term(self, is_checked=True):
        def requirement():
            key, operator = self.pick(*_VALUES), self.pick("In", "In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")
            count = {"Exists": 0, "DoesNotExist": 0, "Gt": 1, "Lt": 1}.get(operator, self.pick(1, 2, 5))
            values = [self.value(key) if is_checked else self.pick(self.value(key), *_TEXTS) for _ in range(count)]
            return needs(key, operator, *values)

        by_name = [needs("metadata.name", self.pick("In", "NotIn"), self.pick(*NODE_NAMES))]
        return {"matchExpressions": self.several(requirement, most=2), **self.some(0.2, matchFields=by_name)}

    def selector(self):
        operator = self.pick("In", "NotIn", "Exists", "DoesNotExist")
        expression = needs(self.pick("app", "tier"), operator, *(["x", ""] if operator.endswith("In") else []))
        by_app = {"matchLabels": {"app": self.pick("x", "y")}}
        return self.pick(by_app, by_app, by_app, {"matchExpressions": [expression]}, {}, None)

    def topology_term(self):
        selector = self.selector()
        keys = self.some(0.3, matchLabelKeys=[self.pick("revision", "absent")]) if selector else {}
        return {"topologyKey": self.pick(ZONE, ZONE, HOSTNAME, HOSTNAME, *_VALUES), "labelSelector": selector, **keys}

    def pod_term(self):
        term = self.topology_term()
        selector = self.pick({}, {"matchLabels": {"kubernetes.io/metadata.name": "default"}}, self.selector())
        term |= self.some(0.2, namespaces=self.pick(["default"], ["other", "other"]), namespaceSelector=selector)
        return term | (self.some(0.2, mismatchLabelKeys=["tenant"]) if term["labelSelector"] else {})

    def spreads(self):
        def spread():
            is_required = self.pick(True, False)
            policies = {name: self.pick("Honor", "Ignore") for name in ("nodeAffinityPolicy", "nodeTaintsPolicy")}
            return self.topology_term() | {
                "maxSkew": self.int32(),
                "whenUnsatisfiable": "DoNotSchedule" if is_required else "ScheduleAnyway",
                **self.some(**policies),
                **(self.some(minDomains=self.int32()) if is_required else {}),
            }

        return list({(each["topologyKey"], each["whenUnsatisfiable"]): each for each in self.several(spread)}.values())

    def affinity(self):
        def rules(required, field, draw):
            weighted = self.several(lambda: {"weight": self.pick(1, 50, 100), field: draw()})
            return self.some(
                requiredDuringSchedulingIgnoredDuringExecution=required,
                preferredDuringSchedulingIgnoredDuringExecution=weighted,
            )

        node_terms = {"nodeSelectorTerms": self.several(self.node_term, 1)}
        return self.some(
            nodeAffinity=rules(node_terms, "preference", lambda: self.node_term(is_checked=False)),
            podAffinity=rules(self.several(self.pod_term, most=2), "podAffinityTerm", self.pod_term),
            podAntiAffinity=rules(self.several(self.pod_term, most=2), "podAffinityTerm", self.pod_term),
        )

    def toleration(self):
        key = self.pick(*_TAINT_KEYS)
        return self.pick(
            {"operator": "Exists"},
            {"key": key, "operator": "Exists", **self.some(effect=self.pick(*_EFFECTS))},
            {"key": key, **self.some(value="red")},
            {"key": key, "effect": "NoExecute", "tolerationSeconds": self.pick(-(2**63), 0, 2**63 - 1)},
        )

    def requests(self):
        return self.some(0.9, cpu=self.quantity("100m", "500m", "2"), memory=self.quantity("128Mi", "1Gi"))

    def container(self, name):
        limits = {
            self.pick(*_EXTENDED): self.count(),
            "ephemeral-storage": self.quantity("1Gi"),
            self.pick("hugepages-2Mi", "hugepages-1Gi"): self.pick("0", "1Gi", "1Ei"),
            "kubernetes.io/" + self.pick("pods", "x" * 63): self.quantity("1"),
        }
        resources = {"requests": self.requests(), "limits": self.some(self.oddness / 3, **limits)}
        if self.chance.random() < 0.1:
            resources = {"limits": resources["requests"] | resources["limits"]}
        number = self.pick(1, 80, 443, 8080, 65535)
        port = {"containerPort": number, "protocol": self.pick("TCP", "UDP", "SCTP")}
        port |= self.some(0.7, hostPort=number, hostIP=self.pick("0.0.0.0", "::", "10.0.0.1", *_TEXTS))
        return {"name": name, "image": "pause", "resources": resources, **self.some(self.oddness, ports=[port])}

    def volume(self, name):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        return {"name": name} | self.pick(
            {"persistentVolumeClaim": {"claimName": self.usually(self.pick(*CLAIMS), "a/b", *_TEXTS[1:])}},
            {"ephemeral": {"volumeClaimTemplate": {"spec": spec}}},
            {"emptyDir": {"sizeLimit": self.quantity("1Gi")}},
            {"awsElasticBlockStore": {"volumeID": "vol-1"}},
        )

    def owners(self):
        kinds = ("StatefulSet", "DaemonSet", "Job", "Node", "Headroom", "é/" * 2000)
        owner = {
            "apiVersion": "example.com/v1",
            "kind": self.usually("ReplicaSet", *kinds),
            "name": self.usually(self.pick("x", "y"), "static", "../a?b", "\x00" * 250, "n" * 100_000),
            "uid": "1",
            "controller": self.usually(True, False, None),
        }
        return self.usually([owner], [], [owner | {"controller": False, "uid": "2"}, owner])

    def annotations(self, *names):
        return self.some(self.oddness / 3, **{name: self.pick(*_TEXTS, *_DURATIONS, *_TIMES) for name in names})

    def pod(self, name):
        annotations = self.annotations(
            *(labels.DO_NOT_DISRUPT, labels.DO_NOT_EVICT, labels.SAFE_TO_EVICT, labels.SURGE),
            *(labels.DETACHED_FROM, labels.DETACHED_AT),
        )
        cost = self.pick("-2147483648", "0", "2147483647")
        annotations |= self.some(self.oddness, **{"controller.kubernetes.io/pod-deletion-cost": cost})
        own_labels = {"app": self.pick("x", "y")} | self.some(tier="", revision="1", tenant="t")
        own_labels |= self.some(0.2, **{labels.TEMPLATE_HASH: "1", labels.DETACHED_HASH: "1"})
        init_containers = [self.container(name) | self.some(restartPolicy="Always") for name in ("i", "j")]
        spec = {"containers": [self.container(name) for name in self.usually("a", "ab", "abc")]}
        spec |= self.some(self.bound_share, nodeName=self.usually(self.pick(*NODE_NAMES[:3]), *NODE_NAMES, "gone"))
        spec |= self.some(0.2 + self.oddness, affinity=self.affinity(), topologySpreadConstraints=self.spreads())
        spec |= self.some(
            self.oddness,
            initContainers=init_containers,
            nodeSelector=self.node_labels(),
            tolerations=self.several(self.toleration),
            volumes=[self.volume(name) for name in self.pick("v", "vw")],
            priorityClassName=self.pick(*PRIORITIES, "system-node-critical"),
            terminationGracePeriodSeconds=self.pick(-1, 0, 2**63 - 1),
        )
        spec |= self.some(
            self.oddness / 3,
            resources={self.pick("requests", "limits"): {"cpu": self.quantity("8"), "memory": self.quantity("9Gi")}},
            runtimeClassName=self.pick(*OVERHEADS),
            hostNetwork=True,
            resourceClaims=[{"name": "device", "resourceClaimName": "device"}],
            schedulerName="another",
        )
        metadata = {"name": name, "labels": own_labels, "annotations": annotations, "ownerReferences": self.owners()}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def condition(self, kind, status, reason=""):
        return {
            "type": self.usually(kind, kind, "PodResizePending", "example.com/gate"),
            "status": self.usually(status, "True", "False", "Unknown", "é" * 3000),
            "reason": self.usually(reason, reason, "Infeasible", "SchedulingGated"),
            "lastTransitionTime": self.time(),
        }

    def pod_status(self, is_bound):
        def held():
            return self.requests() | self.some(self.oddness, **{self.pick("pods", "nodes", "hostport:80/TCP"): "-5"})

        granted = {"name": "a", **self.some(0.8, allocatedResources=held(), resources={"requests": held()})}
        condition = self.condition("Ready", "True")
        if not is_bound:
            condition = self.condition("PodScheduled", "False", "Unschedulable")
        return {
            "phase": self.usually("Running" if is_bound else "Pending", "Pending", "Succeeded", "Failed", "Odd"),
            "conditions": [condition],
            **self.some(0.5, startTime=self.time()),
            **self.some(self.oddness, containerStatuses=[granted]),
            **self.some(self.oddness / 3, nominatedNodeName=self.pick(*NODE_NAMES, "gone"), resize="Infeasible"),
        }

    def node(self, name):
        own_labels = {
            labels.NODE_POOL: self.usually("default", *_VALUES[labels.NODE_POOL]),
            labels.INSTANCE_TYPE: self.usually(self.pick(*_TYPES[:4]), *_TYPES, "unheard.of", ""),
            ZONE: self.value(ZONE),
            CAPACITY_TYPE: self.usually("on-demand", "spot", "reserved", "SPOT", ""),
            HOSTNAME: self.usually(name[:63].strip("."), "a", ""),
            TEAM: self.value(TEAM),
        }
        own_labels = self.some(1 - self.oddness / 4, **own_labels) | self.usually({}, self.node_labels())
        annotations = self.annotations(*labels.NODE_PROTECTIONS, labels.FINGERPRINT, labels.ADOPTED_WITH)
        taint = {"key": self.pick(*_TAINT_KEYS), "effect": self.pick(*_EFFECTS)}
        taint |= self.some(value="red", timeAdded=self.time())
        odd_ids = ("", "aws://", "aws:///z/i-a", "aws:///z/é\x00", "kind://x", "aws:///" + "i" * 3000)
        spec = {"providerID": self.usually(f"aws:///{ZONES[0]}/i-{name[0]}", *odd_ids)}
        spec |= self.some(self.oddness / 2, taints=[taint], unschedulable=True)

        def size():
            resources = {"cpu": self.quantity("4", "16"), "memory": self.quantity("16Gi"), "pods": self.pick("3", "58")}
            odd_name = self.pick(*_EXTENDED, "pods", "nodes", "hourlyCost", "hostport:80/TCP", "hugepages-2Mi", "")
            return self.some(1 - self.oddness / 3, **resources) | self.some(self.oddness, **{odd_name: self.count()})

        ready = {"type": "Ready", "status": "True"}
        conditions = self.usually(
            [ready], [self.condition("Ready", "True")], [ready, self.condition("KernelReady", "False")]
        )
        status = self.some(1 - self.oddness / 3, capacity=size(), allocatable=size(), conditions=conditions)
        metadata = {"name": name, "labels": own_labels, "annotations": annotations}
        return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status}

    def pod_budget(self, name):
        amount = self.pick(0, 1, 2**31 - 1, "0%", "50%", "100%", "0" * 300 + "1%", "101%", "1")
        spec = {"selector": self.selector(), **self.some(0.9, **{self.pick("minAvailable", "maxUnavailable"): amount})}
        spec |= self.some(unhealthyPodEvictionPolicy=self.pick("AlwaysAllow", "IfHealthyBudget"))
        return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name}, "spec": spec}

    def pod_budget_status(self):
        return {"disruptionsAllowed": self.pick(0, 1, 2**31 - 1), "disruptedPods": {"gone": self.time() or _RECENT}}
