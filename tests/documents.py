"""Manifests as dictionaries, and the ways in which tests feed them to Joiner."""

import io
import json
from functools import cache
from pathlib import Path

import yaml

from joiner.manifests import reader
from joiner.model.ec2.catalog import Catalog
from joiner.planning import planner
from joiner_cli import offline
from joiner_local import bundled_types

EXAMPLES = Path(__file__).parents[1] / "examples/policies"
SIZES = ("large", "xlarge", "2xlarge", "4xlarge")
SMALL_CATALOG = (
    *(f"{family}.{size}" for family in ("c7i", "m7i", "r7i", "m7g") for size in SIZES),
    *("g5.xlarge", "g5.12xlarge", "inf2.xlarge", "m6id.large", "c5n.9xlarge", "c5n.xlarge"),
)
NOW = 1_800_000_000.0  # 2027-01-15T08:00:00Z, a Friday
ZONES = bundled_types.DEFAULT_ZONES
FAMILY = "karpenter.k8s.aws/instance-family"
CAPACITY_TYPE = "karpenter.sh/capacity-type"
ZONE = "topology.kubernetes.io/zone"


def needs(key, operator, *values):
    return {"key": key, "operator": operator, "values": list(values)}


def node_pool(name="default", requirements=(), *, node_class="default", labels=None, template=None, **spec):
    """A NodePool of on-demand c7i, m7i and r7i, unless `requirements` set those keys."""
    defaults = [needs(FAMILY, "In", "c7i", "m7i", "r7i"), needs(CAPACITY_TYPE, "In", "on-demand")]
    given = {each["key"] for each in requirements}
    inner = {
        "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": node_class},
        "requirements": [*(each for each in defaults if each["key"] not in given), *requirements],
        **(template or {}),
    }
    disruption = {"consolidationPolicy": "WhenEmpty", "consolidateAfter": "30s", "budgets": [{"nodes": "100%"}]}
    return {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": name},
        "spec": {
            "template": {"metadata": {"labels": labels or {}}, "spec": inner},
            **spec,
            "disruption": disruption | spec.get("disruption", {}),
        },
    }


def node_class(name="default", **spec):
    discovery = [{"tags": {"karpenter.sh/discovery": "test"}}]
    defaults = {
        "role": "JoinerNodeRole",
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "subnetSelectorTerms": discovery,
        "securityGroupSelectorTerms": discovery,
    }
    body = {key: value for key, value in (defaults | spec).items() if value is not None}
    return {"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": {"name": name}, "spec": body}


def cluster(**spec):
    return {"apiVersion": "joiner.dev/v1", "kind": "Cluster", "metadata": {"name": "test"}, "spec": spec}


def example(name, **spec):
    """The documents of examples/policies/NAME.yaml, for the cluster that tests use."""
    found = yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text())
    return [cluster(**each["spec"] | spec) if each["kind"] == "Cluster" else each for each in found]


def container(cpu="500m", memory="512Mi", extended=None, name="app", **fields):
    resources = {"requests": {"cpu": cpu, "memory": memory}, "limits": extended or {}}
    return {"name": name, "image": "pause", "resources": resources, **fields}


def pod_spec(cpu="500m", memory="512Mi", extended=None, **spec):
    return {"containers": [container(cpu, memory, extended)], **spec}


def pod(name, cpu="500m", memory="512Mi", extended=None, *, metadata=None, status=None, **spec):
    document = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **(metadata or {})}}
    return document | {"spec": pod_spec(cpu, memory, extended, **spec), "status": status or {}}


def deployment(name, replicas, cpu="500m", memory="512Mi", extended=None, *, annotations=None, **spec):
    metadata = {"labels": {"app": name}, "annotations": annotations or {}}
    template = {"metadata": metadata, "spec": pod_spec(cpu, memory, extended, **spec)}
    body = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": body}


def daemon_set(name, cpu="200m", memory="256Mi", **spec):
    document = deployment(name, 0, cpu, memory, **spec) | {"kind": "DaemonSet"}
    del document["spec"]["replicas"]
    return document


def aws_node(**environment):
    document = daemon_set("aws-node", "10m", "10Mi", hostNetwork=True, tolerations=[{"operator": "Exists"}])
    return _with_environment(document, environment)


def karpenter_controller(*flags, **environment):
    document = _with_environment(deployment("karpenter", 0), environment)
    document["spec"]["template"]["spec"]["containers"][0]["args"] = list(flags)
    return document


def _with_environment(document, environment):
    (own,) = document["spec"]["template"]["spec"]["containers"]
    own["env"] = [{"name": name, "value": value} for name, value in environment.items()]
    return document | {"metadata": document["metadata"] | {"namespace": "kube-system"}}


def node(name, instance_type="m7i.xlarge", pool="default", created="2027-01-15T07:00:00Z", labels=None, **fields):
    own = {"node.kubernetes.io/instance-type": instance_type, ZONE: ZONES[0], "kubernetes.io/hostname": name}
    own |= ({"karpenter.sh/nodepool": pool} if pool else {}) | (labels or {})
    metadata = {"name": name, "labels": own, "creationTimestamp": created, **fields.pop("metadata", {})}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, **fields}


def pod_budget(app, name=None, **spec):
    body = {"selector": {"matchLabels": {"app": app}}, **spec}
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name or app}, "spec": body}


def consolidating(*arguments, budgets=("100%",), **spec):
    """A pool that removes underutilized nodes at once."""
    written = [each if isinstance(each, dict) else {"nodes": each} for each in budgets]
    disruption = {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "0s", "budgets": written}
    return node_pool(*arguments, **spec | {"disruption": disruption | spec.get("disruption", {})})


def affinity_for(*terms):
    required = {"nodeSelectorTerms": [{"matchExpressions": list(term)} for term in terms]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


def as_yaml(*documents):
    return yaml.safe_dump_all(json.loads(json.dumps(documents)), sort_keys=False)


@cache
def all_types():
    return bundled_types.types()


def small_catalog():
    return Catalog({name: all_types()[name] for name in SMALL_CATALOG})


def read_text(text):
    return reader.read(["-"], all_types(), io.BytesIO(text if isinstance(text, bytes) else text.encode()), "test")


def read(*documents):
    """Reads the documents as manifests, adding the default node class if none is given."""
    has_class = any(each["kind"] == "EC2NodeClass" for each in documents)
    return read_text(as_yaml(*documents, *([] if has_class else [node_class()])))


def snapshot_of(*documents, catalog=None, now=NOW):
    return offline.snapshot(read(*documents), catalog or small_catalog(), ZONES, now)


def plan_of(*documents, **options):
    return planner.plan(snapshot_of(*documents, **options))


def types_in(plan):
    return sorted(each.offerings[0].instance_type for each in plan.launch)


HOSTNAME = "kubernetes.io/hostname"


def pod_term(app, key=HOSTNAME, **fields):
    return {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}, **fields}


def required(kind, *terms):
    """An affinity with required terms. `kind` is podAffinity or podAntiAffinity."""
    return {kind: {"requiredDuringSchedulingIgnoredDuringExecution": list(terms)}}


def preferred(kind, *terms):
    """An affinity with preferred terms, the heaviest first. `kind` may be nodeAffinity too."""
    field = "preference" if kind == "nodeAffinity" else "podAffinityTerm"
    weighted = [{"weight": 100 - index, field: term} for index, term in enumerate(terms)]
    return {kind: {"preferredDuringSchedulingIgnoredDuringExecution": weighted}}


def spread(app, key=ZONE, max_skew=1, **fields):
    return pod_term(app, key, maxSkew=max_skew, whenUnsatisfiable="DoNotSchedule") | fields


def storage_class(name, *zones, mode="WaitForFirstConsumer"):
    terms = [{"matchLabelExpressions": [{"key": ZONE, "values": [zone]}]} for zone in zones]
    header = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}}
    return header | {"provisioner": "ebs.csi.aws.com", "volumeBindingMode": mode, "allowedTopologies": terms}


def volume_claim(name, storage_class="", volume="", mode="ReadWriteOnce"):
    spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}, "storageClassName": storage_class}
    metadata = {"name": name}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": metadata,
        "spec": spec | {"volumeName": volume},
    }


def mounting(*claims):
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
