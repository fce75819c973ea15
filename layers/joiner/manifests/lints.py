"""Pools that are well-formed, but will not do what their author meant."""

import re
from collections.abc import Iterable, Mapping

from joiner.manifests.findings import Findings, Place, did_you_mean
from joiner.manifests.tree import Map
from joiner.model import allocatable
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import ON_DEMAND, RESERVED, SPOT, InstanceType
from joiner.model.k8s import labels
from joiner.model.k8s.requirements import COMPARISONS, Requirement, satisfied
from joiner.model.node_template import NodeTemplate

_FAMILY = labels.INSTANCE + "family"
_NAMED = (labels.INSTANCE_TYPE, _FAMILY, labels.INSTANCE + "category", labels.INSTANCE + "size")
_TYPE_KEYS = {key for key in labels.DERIVED if key.startswith(labels.INSTANCE)} | {
    labels.ARCH,
    labels.INSTANCE_TYPE,
    labels.NITRO_SANDBOX,
}
_FUTURE_FAMILY = re.compile(r"[a-z]{1,4}[0-9]{1,2}[a-z-]*")


def check_pool(
    document: Map,
    node_template: NodeTemplate,
    types: Mapping[str, InstanceType],
    findings: Findings,
    is_bundled: bool = True,
) -> None:
    """`is_bundled` says that `types` may lack the newest, as they are not the region's own."""
    spec = document.at("spec")
    _check_types(spec.at("template", "spec"), node_template, types, findings, is_bundled)
    _check_budgets(spec.at("disruption"), node_template.pool, findings)
    _check_zones(spec.at("template", "spec"), node_template, findings)


def check_class(document: Map, node_class: NodeClass, findings: Findings) -> None:
    devices, usual = node_class.block_devices, allocatable.pod_device(node_class)
    if devices and not any(device.root or device.name == usual for device in devices):
        message = (
            f"{node_class.family} keeps pods on {usual}, which stays at the image's size; "
            "add that device, or mark the pods' own with rootVolume"
        )
        findings.warning(document.at("spec").where("blockDeviceMappings"), message)


def _check_types(
    template: Map, node_template: NodeTemplate, types: Mapping[str, InstanceType], findings: Findings, is_bundled: bool
) -> None:
    written = template.seq("requirements")
    places = {each: written.where(index) for index, each in enumerate(node_template.pool.requirements)}
    if contradiction := _contradiction(node_template):
        findings.error(
            places.get(contradiction[0], written.place), f"no instance type satisfies this pool: {contradiction[1]}"
        )
        return
    own = [each for each in node_template.requirements if labels.SYNONYMS.get(each.key, each.key) in _TYPE_KEYS]
    catalog = [kind.labels() for kind in types.values()]
    matching = [each for each in catalog if satisfied(own, each)]
    unknown = {each: _unknown_values(each, catalog) for each in own if each.key in _NAMED and each.operator == "In"}
    families = {each[_FAMILY] for each in catalog}
    # A family that the catalogue has never heard of may simply be newer than it is.
    may_be_new = is_bundled and any(
        (family := value.partition(".")[0]) not in families and _FUTURE_FAMILY.fullmatch(family)
        for requirement, values in unknown.items()
        for value in values
        if requirement.key in (labels.INSTANCE_TYPE, _FAMILY)
    )
    if not matching:
        culprits = _conflict(own, catalog)
        advice = (
            "; the bundled list lacks that family, so check its name" if may_be_new else "; loosen the requirements"
        )
        hints = (
            did_you_mean(value, _values(each.key, catalog)) for each in culprits for value in unknown.get(each, ())
        )
        message = f"no instance type satisfies {' and '.join(map(str, culprits))}" + (
            next(filter(None, hints), "") or advice
        )
        (findings.warning if may_be_new else findings.error)(places.get(culprits[-1], written.place), message)
    elif not any(node_template.can_boot(types[each[labels.INSTANCE_TYPE]]) for each in matching):
        message = f"no instance type satisfies both this and EC2NodeClass {node_template.node_class.name}; loosen one"
        findings.error(written.place, message)
    else:
        for requirement in unknown:
            _check_values(requirement, own, catalog, places.get(requirement, written.place), findings)


def _contradiction(node_template: NodeTemplate) -> tuple[Requirement, str] | None:
    """Among the requirements that do not depend on the instance type."""
    requirements, shared = node_template.requirements, node_template.shared_labels()
    markets = (SPOT, ON_DEMAND, *([RESERVED] if node_template.node_class.reservations else []))
    for each in requirements:
        about = [other for other in requirements if other.key == each.key]
        if each.key in shared and not each.allows(shared[each.key]):
            return each, f"its nodes have {each.key}={shared[each.key]}, which {each} excludes; change one of them"
        if each.key == labels.CAPACITY_TYPE and not any(satisfied(about, {each.key: v}) for v in markets):
            return (
                each,
                "it allows neither spot nor on-demand, and its node class selects no reservation; "
                "allow one of them, or add capacityReservationSelectorTerms",
            )
        bounds = [
            int(other.values[0]) + step for other in about if other.operator in COMPARISONS for step in range(-1, 102)
        ]
        candidates = [None, "any", *(value for other in about for value in other.values), *map(str, bounds)]
        if not any(all(other.allows(value) for other in about) for value in candidates):
            return each, f"no value satisfies {' and '.join(map(str, about))}; change one of them"
    return None


def _conflict(requirements: list[Requirement], catalog: list[dict[str, str]]) -> list[Requirement]:
    """As few of the requirements as still exclude every type."""
    needed = list(requirements)
    for each in requirements:
        rest = [other for other in needed if other is not each]
        if not any(satisfied(rest, own) for own in catalog):
            needed = rest
    return needed or requirements


def _values(key: str, catalog: Iterable[dict[str, str]]) -> set[str]:
    return {each[key] for each in catalog if key in each}


def _unknown_values(requirement: Requirement, catalog: list[dict[str, str]]) -> list[str]:
    known = _values(requirement.key, catalog)
    return [value for value in requirement.values if value not in known]


def _check_values(
    requirement: Requirement, own: list[Requirement], catalog: list[dict[str, str]], place: Place, findings: Findings
) -> None:
    for value in requirement.values:
        having = [each for each in catalog if each.get(requirement.key) == value]
        if not having:
            fix = (
                did_you_mean(value, _values(requirement.key, catalog))
                or "; check it, unless it is newer than the catalogue"
            )
            findings.warning(place, f"no known instance type has {value}{fix}")
        elif requirement.key in (labels.INSTANCE_TYPE, _FAMILY) and not any(satisfied(own, each) for each in having):
            findings.warning(
                place,
                f"{value} can never match {' and '.join(map(str, _conflict(own, having)))}; remove it, or loosen that",
            )


def _check_zones(template: Map, node_template: NodeTemplate, findings: Findings) -> None:
    region = node_template.cluster.region
    for index, each in enumerate(node_template.pool.requirements):
        is_zone_list = (labels.SYNONYMS.get(each.key, each.key), each.operator) == (labels.ZONE, "In")
        if region and is_zone_list and not any(zone.startswith(region) for zone in each.values):
            findings.error(
                template.seq("requirements").where(index),
                f"none of these zones is in the Cluster's region, {region}; change one of the two",
            )


def _check_budgets(disruption: Map, pool: NodePool, findings: Findings) -> None:
    for index, budget in enumerate(pool.budgets):
        always = [other for other in pool.budgets if other.schedule is None]
        reasons = budget.reasons or ("Empty", "Underutilized", "Drifted")
        unlimited = [
            reason for reason in reasons if not any(not each.reasons or reason in each.reasons for each in always)
        ]
        if budget.schedule and unlimited:
            findings.warning(
                disruption.seq("budgets").where(index),
                f"outside its window this budget limits nothing, and no other covers {', '.join(unlimited)}; "
                'add one without a schedule, such as {nodes: "10%"}',
            )
