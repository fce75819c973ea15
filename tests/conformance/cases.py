"""Random pools, nodes and workloads that mix every constraint. A seed gives one case, with names of its own."""

import random

from joiner_sandbox.kubelet.volumes import csi_node, volume
from tests import documents as d
from tests.documents import CAPACITY_TYPE, FAMILY, HOSTNAME, ZONE, ZONES, needs

OTHER_NAMESPACE = "kube-public"
ARCH, RACK = "kubernetes.io/arch", "example.com/rack"
HARD = {"key": "dedicated", "value": "batch", "effect": "NoSchedule"}
SOFT = {"key": "pricey", "effect": "PreferNoSchedule"}
STARTUP = {"key": "example.com/starting", "effect": "NoSchedule"}
ATTACH_LIMIT = 3
_CRITICAL = "system-node-critical"  # for workload pods too, or a DaemonSet could preempt one and change the case
_NODE_CONDITIONS = [
    *(needs(ZONE, operator, zone) for operator in ("In", "NotIn") for zone in ZONES),
    needs(ZONE, "In", *ZONES[1:]),
    needs(ARCH, "In", "arm64"),
    needs(ARCH, "In", "amd64"),
    needs(CAPACITY_TYPE, "In", "on-demand"),
    needs("karpenter.k8s.aws/instance-cpu", "Gt", "2"),
    needs("karpenter.k8s.aws/instance-cpu", "Lt", "8"),
    needs(RACK, "In", "r2"),
    needs(RACK, "Exists"),
    needs("team", "In", "web"),
    needs("team", "DoesNotExist"),
]


class Case:
    def __init__(self, seed):
        self._random, self.id = random.Random(seed), f"s{seed}"
        self._apps = [f"{self.id}-{letter}" for letter in "abcde"[: self._random.randint(1, 5)]]
        self.storage = []
        self.pools = [self._pool(index) for index in range(self._random.randint(1, 3))]
        self.nodes = [self._node(index) for index in range(self._pick(0, 0, 1, 2, 3))]
        self.storage += [csi_node(node["metadata"]["name"], ATTACH_LIMIT) for node in self.nodes]
        self.workload_pods = [
            self._workload_pod(node, index) for node in self.nodes for index in range(self._pick(0, 1, 2))
        ]
        self.daemon_sets = [self._daemon_set(index) for index in range(self._pick(0, 0, 1, 2))]
        self.pods = [pod for app in self._apps for pod in self._workload(app)]

    @property
    def surroundings(self):
        return [*self.storage, *self.nodes, *self.workload_pods]

    def _pick(self, *choices):
        return self._random.choice(choices)

    def _chance(self, probability):
        return self._random.random() < probability

    def _some(self, choices, most=None):
        return self._random.sample(list(choices), self._random.randint(1, most or len(choices)))

    def _pool(self, index):
        families = needs(FAMILY, "In", *self._some(["c7i", "m7i", "r7i", "m7g"]), *self._pick([], [], ["g5"], ["inf2"]))
        if len(families["values"]) > 1 and self._chance(0.2):
            families["minValues"] = 2
        requirements = [families, needs(CAPACITY_TYPE, "In", *self._some(["spot", "on-demand"]))]
        requirements += [needs(ZONE, "In", *self._some(ZONES))] * self._chance(0.35)
        requirements += [needs(RACK, "In", *self._some(["r1", "r2", "r3"]))] * self._chance(0.4)
        template = {
            "taints": self._pick([], [], [], [SOFT], [HARD] * bool(index)),
            "startupTaints": [STARTUP] * self._chance(0.2),
        }
        limits = self._pick({}, {}, {}, {}, {"cpu": self._pick(4, 12, 24)}, {"nodes": self._pick(1, 2, 4)})
        own = self._pick({}, {"team": "web"})
        return d.node_pool(
            f"pool-{index}", requirements, labels=own, template=template, limits=limits, weight=self._pick(1, 1, 50)
        )

    def _node(self, index):
        allocatable = {
            "cpu": self._pick("1", "4"),
            "memory": "8Gi",
            "pods": "12",
            "ephemeral-storage": "10Gi",
            "hugepages-2Mi": "64Mi",
        }
        own = {ZONE: self._pick(*ZONES), ARCH: "amd64"} | self._pick({}, {RACK: "r1"}, {CAPACITY_TYPE: "on-demand"})
        status = {
            "capacity": allocatable,
            "allocatable": allocatable,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        return d.node(
            f"{self.id}-old-{index}", pool=None, labels=own, spec={"taints": self._pick([], [], [HARD])}, status=status
        )

    def _metadata(self, app):
        return {
            "labels": {"app": app, "version": self._pick("1", "1", "2")},
            "namespace": self._pick(*["default"] * 5, OTHER_NAMESPACE),
        }

    def _workload_pod(self, node, index):
        name, app = node["metadata"]["name"], self._pick(*self._apps)
        repels = d.required("podAntiAffinity", self._pod_term(app, own_odds=0.3)) if self._chance(0.25) else {}
        ports = [self._port()] if index == 0 and self._chance(0.2) else []
        containers = [d.container("300m", ports=ports)]
        return d.pod(
            f"{name}-{index}",
            metadata=self._metadata(app),
            nodeName=name,
            affinity=repels,
            containers=containers,
            priorityClassName=_CRITICAL,
        )

    def _daemon_set(self, index):
        containers = [
            d.container(
                self._pick("100m", "400m"), "200Mi", ports=[self._port()] if index and self._chance(0.4) else []
            )
        ]
        affinity = (
            d.affinity_for([self._pick(*_NODE_CONDITIONS)], [self._pick(*_NODE_CONDITIONS)])
            if self._chance(0.4)
            else {}
        )
        tolerations = self._pick([], [{"operator": "Exists"}])
        return d.daemon_set(
            f"{self.id}-agent-{index}",
            containers=containers,
            affinity=affinity,
            tolerations=tolerations,
            priorityClassName=_CRITICAL,
        )

    def _port(self):
        return {
            "containerPort": 80,
            "hostPort": self._pick(80, 81),
            "hostIP": self._pick("", "", "127.0.0.1", "127.0.0.2"),
            "protocol": self._pick("TCP", "TCP", "UDP"),
        }

    def _key(self):
        return self._pick(*[ZONE] * 5, *[HOSTNAME] * 4, RACK, CAPACITY_TYPE)

    def _selector(self, app, own_odds):
        if self._chance(own_odds):
            return {"matchLabels": {"app": app}}
        apps = self._some(self._apps, min(2, len(self._apps))) if self._chance(0.9) else [f"{self.id}-agent-0"]
        return {"matchExpressions": [needs("app", "In", *apps)]}

    def _pod_term(self, app, own_odds):
        scope = self._pick(
            *[{}] * 4,
            {"namespaces": ["default", OTHER_NAMESPACE]},
            {"namespaceSelector": {}},
            {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": OTHER_NAMESPACE}}},
            {"matchLabelKeys": ["version"]},
            {"mismatchLabelKeys": ["version"]},
        )
        return {"topologyKey": self._key(), "labelSelector": self._selector(app, own_odds), **scope}

    def _spreads(self, app):
        spreads = []
        for key in dict.fromkeys(self._key() for _ in range(self._pick(0, 0, 1, 1, 2))):
            options = [
                {"minDomains": self._pick(2, 3, 4)},
                {"matchLabelKeys": ["version"]},
                {"nodeAffinityPolicy": "Ignore"},
                {"nodeTaintsPolicy": "Honor"},
            ]
            fields = (
                {"whenUnsatisfiable": "ScheduleAnyway"}
                if self._chance(0.2)
                else {k: v for each in options if self._chance(0.2) for k, v in each.items()}
            )
            spreads.append(d.spread(app, key, self._pick(1, 1, 2), labelSelector=self._selector(app, 0.7), **fields))
        return spreads

    def _affinity(self, app):
        affinity = {}
        if self._chance(0.25):
            affinity = d.affinity_for(*(self._some(_NODE_CONDITIONS, 2) for _ in range(self._pick(1, 2))))
        if self._chance(0.2):
            wishes = d.preferred(
                "nodeAffinity", *({"matchExpressions": [each]} for each in self._some(_NODE_CONDITIONS, 3))
            )
            affinity = {"nodeAffinity": affinity.get("nodeAffinity", {}) | wishes["nodeAffinity"]}
        for kind, odds, own_odds in (("podAffinity", 0.25, 0.5), ("podAntiAffinity", 0.35, 0.6)):
            if self._chance(odds):
                terms = [self._pod_term(app, own_odds) for _ in range(self._pick(1, 1, 1, 2))]
                affinity |= self._pick(d.required, d.required, d.preferred)(kind, *terms)
        return affinity

    def _resources(self):
        extended = self._pick(
            *[{}] * 14,
            {"nvidia.com/gpu": 1},
            {"aws.amazon.com/neuron": 1},
            {"ephemeral-storage": "7Gi"},
            {"hugepages-2Mi": "32Mi"},
        )
        main = d.container(
            self._pick("100m", "450m", "900m", "1800m", "3"), self._pick("256Mi", "1500Mi", "5Gi"), extended
        )
        main["ports"] = [self._port()] * self._chance(0.15)
        sidecar, init = (
            d.container("300m", "100Mi", name="sidecar", restartPolicy="Always"),
            d.container("1700m", "1Gi", name="init"),
        )
        only_limits = {"name": "limited", "image": "pause", "resources": {"limits": {"cpu": "500m", "memory": "700Mi"}}}
        extras = [
            {"initContainers": [sidecar, init]},
            {"initContainers": [init, sidecar]},
            {"containers": [main, only_limits]},
        ]
        extras += [{"resources": {"requests": {"cpu": "3500m", "memory": "6Gi"}}}] * (not extended)
        extras += [{"runtimeClassName": "sandboxed", "overhead": {"cpu": "250m", "memory": "120Mi"}}]
        return {"containers": [main]} | self._pick(*[{}] * 8, *extras)

    def _claims(self, name, kind, namespace):
        claim = d.volume_claim(name, volume=name) if kind == "bound" else d.volume_claim(name, kind)
        claim["metadata"]["namespace"] = namespace
        self.storage += [*([volume(name, claim, *self._some(ZONES, 2))] if kind == "bound" else []), claim]
        return name

    def _workload(self, app):
        metadata = self._metadata(app)
        spec = self._resources() | {
            "affinity": self._affinity(app),
            "topologySpreadConstraints": self._spreads(app),
            "tolerations": self._pick([], [], [HARD], [HARD, SOFT]),
            "nodeSelector": self._pick(*[{}] * 9, {ZONE: ZONES[1]}, {RACK: "r1"}, {"team": "web"}),
        }
        kind = self._pick(*[None] * 8, "bound", app)
        if kind == app:
            self.storage.append(d.storage_class(app, *self._pick([], self._some(ZONES))))
        for name in (f"{app}-{index}" for index in range(self._random.randint(1, 6))):
            claims = [
                self._claims(f"{name}-{n}", kind, metadata["namespace"])
                for n in range(self._pick(1, 1, 2) if kind else 0)
            ]
            yield d.pod(name, metadata=metadata, volumes=d.mounting(*claims), **spec)
