"""Reads the Cluster's policies, NodeOverlays and CapacityBuffers into the model, and checks what the policies name."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from joiner.manifests import cross_field_checks
from joiner.manifests.conversion.fields import strip_server_fields
from joiner.manifests.findings import Findings, did_you_mean
from joiner.manifests.schema import policies as schema
from joiner.manifests.schema.cluster import ClusterSpec
from joiner.manifests.schema.node_pool import cron_expression
from joiner.manifests.tree import Map
from joiner.manifests.validation import validate
from joiner.model.config.cluster import Cluster
from joiner.model.config.headroom import CapacityBuffer, PodTemplate, shape_for_pool
from joiner.model.config.node_pool import NodePool
from joiner.model.config.policies import Rollout, Sleep, SpotShare, Standby, Surge, Window
from joiner.model.config.pricing import UNBOUNDED, Commitment, Overlay
from joiner.model.ec2.catalog import ON_DEMAND, SPOT, InstanceType
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import CPU, HOURLY_COST, MICRODOLLARS, NODES, Resources, parse_amount, parse_duration
from joiner.model.k8s.requirements import Requirement

_HEADROOM_NAMESPACE = "joiner"  # of the placeholder pods for a pool's headroom
_MILLICORES_PER_CPU = 1000


def with_policies(cluster: Cluster, spec: ClusterSpec) -> Cluster:
    """Returns `cluster` with the policies in its spec, which docs/policies.md describes."""
    # Commitments are applied in this order: zonal ones first, then the largest discount first.
    commitments = sorted(
        _commitments(spec.commitments), key=lambda commitment: (not commitment.zone, -commitment.discount)
    )
    return replace(
        cluster,
        sleeps=tuple(_sleeps(spec)),
        spot_shares={
            pool_name: SpotShare(settings.spot_percent, settings.on_demand_floor * _MILLICORES_PER_CPU)
            for pool_name, settings in spec.pools.items()
            if settings.spot_percent is not None or settings.on_demand_floor
        },
        commitments=tuple(commitments),
        buffers=tuple(_headroom_buffers(spec)),
        surge=Surge(tuple(sorted(set(spec.surge.namespaces))), parse_duration(spec.surge.timeout)),
        steered_namespaces=tuple(sorted(set(spec.steer_scale_in.namespaces))),
        rollout=Rollout(
            parse_duration(spec.rollout.min_image_age),
            None if spec.rollout.canary is None else parse_duration(spec.rollout.canary),
            spec.rollout.make_room_for_daemon_sets,
        ),
        zones_to_leave=tuple(spec.zones.leave),
        follows_zonal_shift=spec.zones.follow_zonal_shift,
    )


def _window(scheduled: schema.Scheduled, spec: ClusterSpec) -> Window | None:
    """Returns a policy's window, by default in the Cluster's time zone, or None if the policy has no schedule."""
    if scheduled.opens is None or scheduled.until is None:
        return None
    time_zone = scheduled.time_zone or spec.time_zone
    return Window(cron_expression(scheduled.opens), cron_expression(scheduled.until), time_zone)


def _sleeps(spec: ClusterSpec) -> Iterator[Sleep]:
    for sleep in spec.sleep:
        if window := _window(sleep, spec):
            yield Sleep(window, tuple(sleep.pools), parse_duration(sleep.drain_timeout))


def _headroom_buffers(spec: ClusterSpec) -> Iterator[CapacityBuffer]:
    """Yields a buffer for each headroom entry. It is named after the pool, and numbered if the pool has several."""
    for pool_name, settings in spec.pools.items():
        for number, headroom in enumerate(settings.headroom, 1):
            yield CapacityBuffer(
                namespace=_HEADROOM_NAMESPACE,
                name=f"{pool_name}:{number}" if len(settings.headroom) > 1 else pool_name,
                replicas=headroom.replicas,
                window=_window(headroom, spec),
                pool=pool_name,
                template=PodTemplate(shape_for_pool(pool_name, _parse_resources(headroom.requests))),
            )


def _commitments(entries: Sequence[schema.Commitment]) -> Iterator[Commitment]:
    """Yields the commitments. Each is named after the type or family that it covers, and numbered if several do."""
    all_covered = [entry.instance_type or entry.family for entry in entries]
    for index, entry in enumerate(entries):
        covered = all_covered[index]
        number = all_covered[: index + 1].count(covered)
        name = f"{covered}:{number}" if all_covered.count(covered) > 1 else covered
        discount = (entry.discount_percent or 100) / 100  # by default the instances are paid for, and so cost nothing
        unit, amount = _committed_amount(entry)
        expires_at = None if entry.expires is None else schema.parse_timestamp(entry.expires)
        yield Commitment(name, covered, discount, unit, amount, entry.zone, expires_at)


def _committed_amount(entry: schema.Commitment) -> tuple[str, int]:
    """Returns a commitment's unit and amount. A discount that gives no amount covers any number of nodes."""
    if entry.count:
        return NODES, entry.count
    if entry.cpu:
        return CPU, entry.cpu * _MILLICORES_PER_CPU
    if entry.hourly_cost:
        return HOURLY_COST, max(round(entry.hourly_cost * MICRODOLLARS), 1)
    return NODES, UNBOUNDED


def check_references(
    spec: Map, cluster: Cluster, pools: Sequence[NodePool], types: Mapping[str, InstanceType], findings: Findings
) -> None:
    """Checks the pools, instance types, zones and resources that the Cluster's `spec` names.

    A policy whose name matches nothing would otherwise silently do nothing.
    """
    if not cluster.live_pools:  # a live pool need not be in the files
        _check_sleep_pools(spec, [pool.name for pool in pools], findings)
    _check_committed_types(spec, types, findings)
    for index, zone in enumerate(cluster.zones_to_leave):
        is_zone_id = "-az" in zone  # such as use1-az1, which does not start with its region
        if cluster.region and not is_zone_id and not zone.startswith(cluster.region):
            findings.error(spec.at("zones").seq("leave").place_of(index), f"{zone} is not in {cluster.region}")
    for pool in pools:
        settings = spec.at("pools", pool.name)
        for headroom in settings.seq("headroom").maps():
            cross_field_checks.check_limits(headroom.at("requests"), findings)
        if pool.name in cluster.spot_shares:
            _check_spot_share(settings, pool, findings)
        if pool.name in cluster.standby:
            _check_standby(settings, cluster.standby[pool.name], pool, types, findings)


def _check_standby(
    settings: Map, standby: Standby, pool: NodePool, types: Mapping[str, InstanceType], findings: Findings
) -> None:
    """Checks that the pool can launch its standby nodes."""
    name, type_place = standby.instance_type, settings.at("standby").place_of("instanceType")
    if pool.replicas is not None:
        findings.error(settings.place_of("standby"), "a static pool adds no node for a pending pod; remove this")
    node_labels = {labels.CAPACITY_TYPE: ON_DEMAND}
    if name in types:
        node_labels |= labels.with_synonyms(types[name].labels())
        if types[name].vcpu * 1000 > pool.limits.get(CPU, UNBOUNDED):
            findings.warning(type_place, "one such node is over the pool's limit for cpu, so none is launched")
    else:
        findings.warning(type_place, f"the catalogue has no such instance type{did_you_mean(name, list(types))}")
    for requirement in pool.requirements:
        if requirement.key not in node_labels or requirement.allows(node_labels[requirement.key]):
            continue
        if requirement.key == labels.CAPACITY_TYPE:
            message = "only on-demand instances can be stopped; allow on-demand in the pool, or remove this"
            findings.error(settings.place_of("standby"), message)
        else:
            findings.error(type_place, f"the pool's requirement {requirement} rules out {name}")


def _check_sleep_pools(spec: Map, pool_names: Sequence[str], findings: Findings) -> None:
    for sleep in spec.seq("sleep").maps():
        listed_names = sleep.seq("pools")
        for index, name in enumerate(listed_names):
            if name not in pool_names:
                fix = did_you_mean(str(name), pool_names) or "; add it"
                findings.error(listed_names.place_of(index), f"there is no such pool{fix}")


def _check_committed_types(spec: Map, types: Mapping[str, InstanceType], findings: Findings) -> None:
    names_by_field = {"instanceType": set(types), "family": {name.partition(".")[0] for name in types}}
    for commitment in spec.seq("commitments").maps():
        for field, names_in_catalog in names_by_field.items():
            name = commitment.text(field)
            if name and name not in names_in_catalog:
                fix = did_you_mean(name, names_in_catalog) or "; check its name"
                findings.warning(commitment.place_of(field), f"the catalogue has no {name}{fix}")


def _check_spot_share(settings: Map, pool: NodePool, findings: Findings) -> None:
    """Warns of a spot share for a pool that does not allow both spot and on-demand."""
    requirements = [requirement for requirement in pool.requirements if requirement.key == labels.CAPACITY_TYPE]
    for capacity_type in (SPOT, ON_DEMAND):
        if not all(requirement.allows(capacity_type) for requirement in requirements):
            place = settings.place_of("spotPercent" if "spotPercent" in settings else "onDemandFloor")
            findings.warning(place, f"has no effect, as the pool does not allow {capacity_type}; allow both")
            return


def read_overlays(documents: Sequence[Map], findings: Findings) -> tuple[Overlay, ...]:
    """Returns the NodeOverlays in order of precedence."""
    manifests = []
    for document in documents:
        strip_server_fields(document, findings)
        if manifest := validate(schema.NodeOverlay, document, findings):
            manifests.append(manifest)
    return tuple(sorted(map(_overlay, manifests), key=lambda overlay: overlay.precedence, reverse=True))


def _overlay(manifest: schema.NodeOverlay) -> Overlay:
    """Returns the model's overlay, which expresses every price change as `price * factor + surcharge`."""
    spec = manifest.spec
    requirements = tuple(
        Requirement(labels.SYNONYMS.get(written.key, written.key), written.operator, tuple(written.values))
        for written in spec.requirements
    )
    overlay = Overlay(
        manifest.metadata.name, requirements, capacity=_parse_resources(spec.capacity), weight=spec.weight
    )
    if spec.price is not None:
        return replace(overlay, factor=0, surcharge=float(spec.price))
    adjustment = spec.price_adjustment
    if not adjustment:
        return overlay
    if adjustment.endswith("%"):
        return replace(overlay, factor=1 + float(adjustment[:-1]) / 100)
    return replace(overlay, factor=1, surcharge=float(adjustment))


def read_buffers(
    documents: Sequence[Map], templates: Mapping[str, PodTemplate], findings: Findings
) -> Iterator[CapacityBuffer]:
    """Yields the CapacityBuffers.

    A buffer whose PodTemplate is among `templates` carries that template, so the cluster need not have it.
    """
    for document in documents:
        # Only this kind is namespaced, so its namespace is set aside while the shared steps run.
        metadata = document.at("metadata")
        namespace = metadata.text("namespace")
        metadata.pop("namespace", None)
        strip_server_fields(document, findings)
        manifest = validate(schema.CapacityBuffer, document, findings)
        cross_field_checks.check_limits(document.at("spec", "limits"), findings)
        if namespace:
            metadata.put("namespace", namespace)
        if manifest is None:
            continue
        spec = manifest.spec
        if spec.replicas is None and spec.percentage is None and not spec.limits:
            findings.warning(document.place_of("spec"), "has no size, so it keeps no room; set replicas or percentage")
        buffer = CapacityBuffer(
            namespace or "default",
            manifest.metadata.name,
            spec.replicas,
            spec.percentage,
            _parse_resources(spec.limits),
        )
        if spec.scalable_ref:
            yield replace(buffer, source=(spec.scalable_ref.kind, spec.scalable_ref.name))
        elif spec.pod_template_ref:
            buffer = replace(buffer, source=("PodTemplate", spec.pod_template_ref.name))
            yield replace(buffer, template=templates.get(buffer.source_key))


def _parse_resources(quantities: Mapping[str, str]) -> Resources:
    return {name: parse_amount(name, quantity) for name, quantity in quantities.items()}
