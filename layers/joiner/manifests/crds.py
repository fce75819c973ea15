"""The CustomResourceDefinitions that Joiner offers to a cluster without Karpenter's.

Their schemas are generated from the models that validate files, so `kubectl explain` describes the same fields, and
the API server refuses an unknown field or a value of the wrong form. Rules that compare fields are not in the schemas:
Joiner checks those, and reports in the object's status.
"""

from typing import Any

import yaml
from pydantic import BaseModel

from joiner.kube import karpenter
from joiner.kube.karpenter import Kind, Object
from joiner.manifests.schema import node_class, node_pool, policies
from joiner.manifests.schema.kubelet_passed_through import PassedThrough

GENERATED_LABEL = "joiner.dev/generated"  # marks a definition that a deploy may bring up to date

_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
# The keywords that mean the same in JSON Schema and in a CRD. Defaults are left out, as Joiner tells unset from set.
_KEYWORDS = (
    *("type", "description", "enum", "pattern", "required", "minimum", "maximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "maxProperties"),
)
_COLUMNS = [
    {"name": "Ready", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Ready")].status'},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]


def definitions() -> list[Object]:
    """Returns the definitions of NodePool, EC2NodeClass, NodeOverlay and CapacityBuffer."""
    pools = _definition(karpenter.NODE_POOLS, node_pool.NodePool)
    (version,) = pools["spec"]["versions"]
    version["subresources"]["scale"] = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.nodes"}
    version["additionalPrinterColumns"][:0] = [
        {"name": "NodeClass", "type": "string", "jsonPath": ".spec.template.spec.nodeClassRef.name"},
        {"name": "Nodes", "type": "integer", "jsonPath": ".status.nodes"},
    ]

    classes = _definition(karpenter.NODE_CLASSES, node_class.EC2NodeClass)
    classes["spec"]["names"]["shortNames"] = ["ec2nc"]
    spec = classes["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    spec["properties"]["kubelet"]["properties"] |= _schema_of(PassedThrough)["properties"]

    overlays = _definition(karpenter.NODE_OVERLAYS, policies.NodeOverlay)
    return [pools, classes, overlays, _definition(karpenter.CAPACITY_BUFFERS, policies.CapacityBuffer)]


def as_yaml() -> str:
    return yaml.dump_all(definitions(), Dumper=_DumperWithoutAliases, sort_keys=False, width=120)


class _DumperWithoutAliases(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _definition(kind: Kind, model: type[BaseModel]) -> Object:
    schema = _schema_of(model)
    schema["required"] = ["spec"]
    schema["properties"] |= {
        "metadata": {"type": "object"},
        "status": {"type": "object", "description": "What Joiner has found, in conditions.", **_ANYTHING},
    }
    version = {
        "name": kind.version,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": schema},
        "additionalPrinterColumns": list(_COLUMNS),
    }
    name = model.__name__
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{kind.group}", "labels": {GENERATED_LABEL: "true"}},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.is_namespaced else "Cluster",
            "names": {"kind": name, "plural": kind.plural, "singular": name.lower(), "categories": ["karpenter"]},
            "versions": [version],
        },
    }


def _schema_of(model: type[BaseModel]) -> Object:
    schema = model.model_json_schema()
    return _structural(schema, schema.get("$defs", {}))


def _structural(schema: Object, shared: dict[str, Object]) -> Object:
    """Returns a JSON Schema in the restricted form that a CRD takes: with no references, unions or rules for keys."""
    if reference := schema.get("$ref"):
        rest = {key: value for key, value in schema.items() if key != "$ref"}
        return _structural(shared[reference.rpartition("/")[2]] | rest, shared)
    if choices := schema.get("anyOf"):  # an optional field; the API server drops a null by itself
        (choice,) = (choice for choice in choices if choice.get("type") != "null")
        return _structural(choice | {key: value for key, value in schema.items() if key != "anyOf"}, shared)

    result: dict[str, Any] = {key: schema[key] for key in _KEYWORDS if key in schema}
    if "const" in schema:
        result["enum"] = [schema["const"]]
    if "items" in schema:
        result["items"] = _structural(schema["items"], shared)
    if "properties" in schema:
        result["properties"] = {name: _structural(field, shared) for name, field in schema["properties"].items()}
    elif schema.get("type") == "object":
        values = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
        result["additionalProperties"] = _structural(values if isinstance(values, dict) else {}, shared)
    return result if "type" in result else result | _ANYTHING
