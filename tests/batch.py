"""Documents for GPU and batch clusters: DRA's objects, PodGroups and ProvisioningRequests."""

from joiner.kube import discovery, karpenter
from joiner_sandbox.kube_client import path_of
from tests import documents as d

NVIDIA, EFA = "gpu.nvidia.com", "efa.networking.k8s.aws"
TYPES = (
    *("c7i.large", "c7i.xlarge", "c5n.9xlarge", "g4dn.xlarge", "g4dn.2xlarge", "g4dn.12xlarge"),
    *("g5.xlarge", "g5.2xlarge", "g5.12xlarge", "g6e.xlarge", "g6e.12xlarge", "p4d.24xlarge", "p5.48xlarge"),
)
ATOMIC = "best-effort-atomic-scale-up.autoscaling.x-k8s.io"
CHECK = "check-capacity.autoscaling.x-k8s.io"
CONSUMES = "autoscaling.x-k8s.io/consume-provisioning-request"
ONE_GPU = {"nvidia.com/gpu": 1}
_CLASS_SELECTORS = {
    NVIDIA: "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'",
    EFA: 'device.driver == "dra.net" && device.attributes["dra.net"].pciDevice == "Elastic Fabric Adapter (EFA)"',
}


def catalog(*names):
    return d.Catalog({name: d.all_types()[name] for name in names or TYPES})


def pool(*families, make=d.node_pool, name="default", **spec):
    families = families or sorted({each.partition(".")[0] for each in TYPES})
    return make(name, [d.needs(d.FAMILY, "In", *families)], **spec)


def _dra(kind, name, spec):
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def _selectors(expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def device_class(name, *expressions):
    return _dra("DeviceClass", name, {"selectors": _selectors(expressions or [_CLASS_SELECTORS[name]])})


def memory_at_least(amount):
    return f'device.capacity["gpu.nvidia.com"].memory.compareTo(quantity("{amount}")) >= 0'


def attribute(name, comparison):
    return f'device.attributes["gpu.nvidia.com"].{name}{comparison}'


def devices(*expressions, device_class=NVIDIA, **fields):
    """An exact request, or one alternative of firstAvailable."""
    return {"deviceClassName": device_class, "selectors": _selectors(expressions), **fields}


def _claim_spec(requests, fields):
    """Each request is the result of `devices`, or a list of those for firstAvailable."""
    written = [
        {"firstAvailable": [each | {"name": f"choice-{rank}"} for rank, each in enumerate(request)]}
        if isinstance(request, list)
        else {"exactly": request}
        for request in requests
    ]
    return {"devices": {"requests": [each | {"name": f"r{index}"} for index, each in enumerate(written)], **fields}}


def claim_template(name, *requests, **fields):
    return _dra("ResourceClaimTemplate", name, {"spec": _claim_spec(requests or [devices()], fields)})


def claim(name, *requests, **fields):
    return _dra("ResourceClaim", name, _claim_spec(requests or [devices()], fields))


def allocated(document, node, *device_names, request="r0"):
    results = [{"request": request, "driver": NVIDIA, "pool": node, "device": name} for name in device_names]
    return document | {"status": {"allocation": {"devices": {"results": results}}}}


def gpu(name, memory="23028Mi", kind="gpu", **fields):
    attributes = {"type": {"string": kind}, "uuid": {"string": name}, "driverVersion": {"version": "580.82.7"}}
    return {"name": name, "attributes": attributes, "capacity": {"memory": {"value": memory}}, **fields}


def resource_slice(node, *published, name=None, **pool_fields):
    spec = {"driver": NVIDIA, "nodeName": node, "pool": {"name": node, **pool_fields}, "devices": list(published)}
    return _dra("ResourceSlice", name or node, spec)


def from_template(name):
    """The keyword arguments for a pod that gets its own claim from this template."""
    return {"resourceClaims": [{"name": "devices", "resourceClaimTemplateName": name}]}


def sharing(name):
    return {"resourceClaims": [{"name": "devices", "resourceClaimName": name}]}


def pod_template(name, cpu="2", extended=ONE_GPU, annotations=None, **spec):
    metadata = {"labels": {"app": name}, "annotations": annotations or {}}
    template = {"metadata": metadata, "spec": d.pod_spec(cpu, "1Gi", extended, **spec)}
    return {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": name}, "template": template}


def request(name, class_name=ATOMIC, parameters=None, **counts):
    """A ProvisioningRequest. Each keyword is a PodTemplate's name, with its count."""
    pod_sets = [{"podTemplateRef": {"name": template}, "count": count} for template, count in counts.items()]
    spec = {"provisioningClassName": class_name, "podSets": pod_sets, "parameters": parameters or {}}
    header = {"apiVersion": "autoscaling.x-k8s.io/v1", "kind": "ProvisioningRequest", "metadata": {"name": name}}
    return header | {"spec": spec}


def consumers(name, count, request_name, cpu="2", extended=ONE_GPU, **spec):
    return d.deployment(name, count, cpu, "1Gi", extended, annotations={CONSUMES: request_name}, **spec)


POD_GROUP_APIS = {
    "kubernetes": "scheduling.k8s.io/v1beta1",
    "volcano": "scheduling.volcano.sh/v1beta1",
    "coscheduling": "scheduling.x-k8s.io/v1alpha1",
}


def pod_group(name, minimum, api="coscheduling"):
    spec = {"schedulingPolicy": {"gang": {"minCount": minimum}}} if api == "kubernetes" else {"minMember": minimum}
    return {"apiVersion": POD_GROUP_APIS[api], "kind": "PodGroup", "metadata": {"name": name}, "spec": spec}


def gang(name, count, api="coscheduling", cpu="2", extended=ONE_GPU, **spec):
    """A Deployment whose pods are in the PodGroup of the same name."""
    document = d.deployment(name, count, cpu, "1Gi", extended, **spec)
    template = document["spec"]["template"]
    if api == "kubernetes":
        template["spec"]["schedulingGroup"] = {"podGroupName": name}
    elif api == "volcano":
        template["metadata"]["annotations"]["scheduling.k8s.io/group-name"] = name
    else:
        template["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] = name
    return document


def define(loop, document):
    """Installs a CRD, with no schema, for the document's kind, and waits until discovery lists it."""
    group, version = document["apiVersion"].split("/")
    plural = document["kind"].lower() + "s"
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": document["kind"], "plural": plural},
            "versions": [served | {"schema": {"openAPIV3Schema": anything}}],
        },
    }
    loop.kube.unless_gone("POST", karpenter.DEFINITIONS, definition)
    loop.wait(lambda: discovery.api_root(loop.kube.transport, group, plural))


def conditions(loop, document):
    """Returns a request's conditions by type."""
    return {each["type"]: each for each in loop.kube.get(path_of(document)).get("status", {}).get("conditions", ())}


def is_true(loop, document, condition_type):
    return conditions(loop, document).get(condition_type, {}).get("status") == "True"
