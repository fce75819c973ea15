"""Finds pools and node classes that are well-formed, but will not do what their author meant."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from joiner.manifests.findings import Findings, Place, did_you_mean, quoted
from joiner.manifests.schema.node_pool import FIXED_VALUES
from joiner.manifests.tree import Map
from joiner.model import allocatable
from joiner.model.config.cluster import Cluster
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import DEFAULT_BUDGET_REASONS, NodePool
from joiner.model.ec2.catalog import ON_DEMAND, RESERVED, SPOT, InstanceType
from joiner.model.ec2.cpu_speed import cpu_speed
from joiner.model.k8s import labels
from joiner.model.k8s.requirements import COMPARISONS, Requirement, satisfied
from joiner.model.node_template import NodeTemplate

_TypeLabels = dict[str, str]  # the labels of one instance type

_FAMILY = labels.INSTANCE_PREFIX + "family"
_TYPE_OR_FAMILY = (labels.INSTANCE_TYPE, _FAMILY)
# The labels whose values are names, and so can be misspelt.
_NAME_LABELS = (*_TYPE_OR_FAMILY, labels.INSTANCE_PREFIX + "category", labels.INSTANCE_PREFIX + "size")
# The labels whose values depend only on the instance type.
_INSTANCE_TYPE_LABELS = {key for key in labels.DERIVED if key.startswith(labels.INSTANCE_PREFIX)} | {
    labels.ARCH,
    labels.INSTANCE_TYPE,
    labels.NITRO_SANDBOX,
}
_PLAUSIBLE_FAMILY = re.compile(r"[a-z]{1,4}[0-9]{1,2}[a-z-]*")  # such as m9g or c8i-flex


class _Contradiction(NamedTuple):
    requirement: Requirement  # where the error is reported
    message: str


def check_pool(
    document: Map,
    node_template: NodeTemplate,
    types: Mapping[str, InstanceType],
    findings: Findings,
) -> None:
    """Checks that the pool can launch some instance type in the cluster's region, and that its budgets have no gap.

    `types` may be the list that ships with Joiner, or a region's. Either can lack a family that exists.
    """
    spec = document.at("spec")
    _check_instance_types(spec.at("template", "spec"), node_template, types, findings)
    _check_fixed_values(spec.at("template", "spec"), node_template.pool, findings)
    _check_budgets(spec.at("disruption"), node_template.pool, findings)
    _check_zones(spec.at("template", "spec"), node_template, findings)
    standby = node_template.cluster.standby.get(node_template.pool.name)
    if standby and standby.images and node_template.node_class.instance_store_raid:
        message = "its node class keeps images on the instance store, which a stop erases; its standby nodes lose them"
        findings.warning(spec.at("template", "spec").place_of("nodeClassRef"), message)


def check_class(document: Map, node_class: NodeClass, cluster: Cluster, findings: Findings) -> None:
    """Warns of volumes that Joiner may have no right to encrypt, and of mappings that leave out the pods' device."""
    spec = document.at("spec")
    for mapping in spec.seq("blockDeviceMappings").maps():
        key = mapping.at("ebs").text("kmsKeyID")
        if key and not (key.startswith("arn:") and ":alias/" not in key) and not cluster.deployment.ebs_keys:
            message = (
                "is not a key's ARN, so the stack cannot grant its use, and EC2 may end each new instance; "
                "write the ARN, or list it in the Cluster's existing.ebsKeys"
            )
            findings.warning(mapping.at("ebs").place_of("kmsKeyID"), message)

    devices = node_class.block_devices
    pod_device = allocatable.pod_device(node_class)
    if devices and not any(device.root or device.name == pod_device for device in devices):
        message = (
            f"{node_class.family} keeps pods on {pod_device}, which stays at the image's size; "
            "add that device, or mark the pods' own with rootVolume"
        )
        findings.warning(document.at("spec").place_of("blockDeviceMappings"), message)


def _check_instance_types(
    template_spec: Map,
    node_template: NodeTemplate,
    types: Mapping[str, InstanceType],
    findings: Findings,
) -> None:
    """Reports a pool that matches no instance type, or else the listed names that can never match."""
    written = template_spec.seq("requirements")
    index_of = {requirement: index for index, requirement in enumerate(node_template.pool.requirements)}

    def place_of(requirement: Requirement) -> Place:
        # A requirement that comes from a template label has no item in the list.
        return written.place_of(index_of[requirement]) if requirement in index_of else written.place

    if contradiction := _find_contradiction(node_template):
        message = f"no instance type satisfies this pool: {contradiction.message}"
        findings.error(place_of(contradiction.requirement), message)
        return
    requirements = [
        requirement
        for requirement in node_template.requirements
        if labels.SYNONYMS.get(requirement.key, requirement.key) in _INSTANCE_TYPE_LABELS
    ]
    catalog = [instance_type.labels() for instance_type in types.values()]
    matching = [type_labels for type_labels in catalog if satisfied(requirements, type_labels)]
    if not matching:
        conflicting = _minimal_conflict(requirements, catalog)
        if _may_name_new_family(requirements, catalog):
            report = findings.warning
            advice = "; the catalogue lacks that family, so check its name"
        else:
            report = findings.error
            advice = "; loosen the requirements"
        fix = _spelling_hint(conflicting, catalog) or advice
        report(place_of(conflicting[-1]), f"no instance type satisfies {_describe(conflicting)}{fix}")
    elif not any(node_template.can_boot(types[type_labels[labels.INSTANCE_TYPE]]) for type_labels in matching):
        message = f"no instance type satisfies both this and EC2NodeClass {node_template.node_class.name}"
        if reserved := node_template.cluster.reserved_enis:
            message += f", with the Cluster's reservedENIs of {reserved}"
        kubelet = node_template.node_class.kubelet
        hint = ", or lower kubeReserved and systemReserved" if kubelet.kube_reserved or kubelet.system_reserved else ""
        findings.error(written.place, f"{message}; loosen one{hint}")
    elif all(node_template.is_too_slow(types[type_labels[labels.INSTANCE_TYPE]]) for type_labels in matching):
        fastest = max(cpu_speed(type_labels[labels.INSTANCE_TYPE]) for type_labels in matching)
        message = (
            f"the pool's minCpuSpeed of {node_template.min_cpu_speed:g} rules out every type that it allows; "
            f"the fastest has {fastest:g}, with c7i as 1"
        )
        findings.warning(written.place, message)
    else:
        for requirement in filter(_lists_names, requirements):
            _check_listed_names(requirement, requirements, catalog, place_of(requirement), findings)


def _describe(requirements: Iterable[Requirement]) -> str:
    return " and ".join(map(str, requirements))


def _find_contradiction(node_template: NodeTemplate) -> _Contradiction | None:
    """Returns the first requirement that no node of the pool can satisfy, whatever its instance type."""
    shared_labels = node_template.shared_labels()
    capacity_types = [SPOT, ON_DEMAND]
    if node_template.node_class.reservations:
        capacity_types.append(RESERVED)
    for requirement in node_template.requirements:
        key = requirement.key
        on_same_key = [other for other in node_template.requirements if other.key == key]
        if key in shared_labels and not requirement.allows(shared_labels[key]):
            message = f"its nodes have {key}={shared_labels[key]}, which {requirement} excludes; change one of them"
            return _Contradiction(requirement, message)
        if key == labels.CAPACITY_TYPE and not any(satisfied(on_same_key, {key: value}) for value in capacity_types):
            message = (
                "it allows neither spot nor on-demand, and its node class selects no reservation; "
                "allow one of them, or add capacityReservationSelectorTerms"
            )
            return _Contradiction(requirement, message)
        if not _is_satisfiable(on_same_key):
            return _Contradiction(requirement, f"no value satisfies {_describe(on_same_key)}; change one of them")
    return None


def _is_satisfiable(requirements: list[Requirement]) -> bool:
    """Whether some value of one label, or the label's absence, satisfies all the requirements on that label."""
    candidates: list[str | None] = [None, "any"]  # no label, and a value that is not listed
    for requirement in requirements:
        candidates += requirement.values
        if requirement.operator in COMPARISONS:
            # Try a run of numbers around the bound, as a NotIn may exclude the nearest.
            bound = int(requirement.values[0])
            candidates += [str(bound + offset) for offset in range(-1, 102)]
    return any(all(requirement.allows(value) for requirement in requirements) for value in candidates)


def _minimal_conflict(requirements: list[Requirement], catalog: list[_TypeLabels]) -> list[Requirement]:
    """Returns requirements that together exclude every type in `catalog`, and of which none can be left out."""
    needed = list(requirements)
    for requirement in requirements:
        others = [other for other in needed if other is not requirement]
        if not any(satisfied(others, type_labels) for type_labels in catalog):
            needed = others
    return needed or requirements


def _lists_names(requirement: Requirement) -> bool:
    """Whether the requirement is an In that lists instance types, families, categories or sizes."""
    return requirement.key in _NAME_LABELS and requirement.operator == "In"


def _label_values(key: str, catalog: list[_TypeLabels]) -> set[str]:
    return {type_labels[key] for type_labels in catalog if key in type_labels}


def _unknown_names(requirement: Requirement, catalog: list[_TypeLabels]) -> list[str]:
    """Returns the names that the requirement lists and no type in `catalog` has."""
    if not _lists_names(requirement):
        return []
    names_in_catalog = _label_values(requirement.key, catalog)
    return [name for name in requirement.values if name not in names_in_catalog]


def _may_name_new_family(requirements: list[Requirement], catalog: list[_TypeLabels]) -> bool:
    """Whether the requirements name a plausible family that `catalog` lacks, perhaps because the family is newer."""
    families_in_catalog = _label_values(_FAMILY, catalog)
    for requirement in requirements:
        if requirement.key not in _TYPE_OR_FAMILY:
            continue
        for name in _unknown_names(requirement, catalog):
            family = name.partition(".")[0]
            if family not in families_in_catalog and _PLAUSIBLE_FAMILY.fullmatch(family):
                return True
    return False


def _spelling_hint(requirements: list[Requirement], catalog: list[_TypeLabels]) -> str:
    """Returns "; did you mean X?" for the first listed name that looks misspelt, or the empty string."""
    for requirement in requirements:
        for name in _unknown_names(requirement, catalog):
            if hint := did_you_mean(name, _label_values(requirement.key, catalog)):
                return hint
    return ""


def _check_listed_names(
    requirement: Requirement,
    all_requirements: list[Requirement],
    catalog: list[_TypeLabels],
    place: Place,
    findings: Findings,
) -> None:
    """Warns of each listed name that is unknown, and each listed type or family that other requirements exclude."""
    for name in requirement.values:
        named_types = [type_labels for type_labels in catalog if type_labels.get(requirement.key) == name]
        if not named_types:
            hint = did_you_mean(name, _label_values(requirement.key, catalog))
            fix = hint or "; check it, unless it is newer than the catalogue"
            findings.warning(place, f"no known instance type has {name}{fix}")
        elif requirement.key in _TYPE_OR_FAMILY:
            can_match = any(satisfied(all_requirements, type_labels) for type_labels in named_types)
            if not can_match:
                conflicting = _minimal_conflict(all_requirements, named_types)
                findings.warning(place, f"{name} can never match {_describe(conflicting)}; remove it, or loosen that")


def _check_fixed_values(template_spec: Map, pool: NodePool, findings: Findings) -> None:
    """Warns of a value that its label never has. The schema allows one beside a real value, as Karpenter does."""
    for index, requirement in enumerate(pool.requirements):
        possible = FIXED_VALUES.get(labels.SYNONYMS.get(requirement.key, requirement.key), requirement.values)
        if stray := [value for value in requirement.values if value not in possible]:
            fix = did_you_mean(stray[0], possible) or "; remove it"
            place = template_spec.seq("requirements").place_of(index)
            findings.warning(place, f"{requirement.key} is never {quoted(stray[0])}, so that value does nothing{fix}")


def _check_zones(template_spec: Map, node_template: NodeTemplate, findings: Findings) -> None:
    """Reports a list of zones of which none is in the Cluster's region."""
    region = node_template.cluster.region
    if not region:
        return
    for index, requirement in enumerate(node_template.pool.requirements):
        is_about_zones = labels.SYNONYMS.get(requirement.key, requirement.key) == labels.ZONE
        lists_zones = is_about_zones and requirement.operator == "In"
        if lists_zones and not any(zone.startswith(region) for zone in requirement.values):
            findings.error(
                template_spec.seq("requirements").place_of(index),
                f"none of these zones is in the Cluster's region, {region}; change one of the two",
            )


def _check_budgets(disruption: Map, pool: NodePool, findings: Findings) -> None:
    """Warns of a scheduled budget for a reason that has no limit outside the budget's window."""
    always_active = [budget for budget in pool.budgets if budget.schedule is None]
    for index, budget in enumerate(pool.budgets):
        if not budget.schedule:
            continue
        unlimited_reasons = [
            reason
            for reason in budget.reasons or DEFAULT_BUDGET_REASONS
            if not any(reason in (other.reasons or DEFAULT_BUDGET_REASONS) for other in always_active)
            and reason in DEFAULT_BUDGET_REASONS  # repair has no limit by default either
        ]
        if unlimited_reasons:
            findings.warning(
                disruption.seq("budgets").place_of(index),
                f"outside its window this budget limits nothing, and no other covers {', '.join(unlimited_reasons)}; "
                'add one without a schedule, such as {nodes: "10%"}',
            )
