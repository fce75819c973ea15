"""The Cluster's policies, NodeOverlays and CapacityBuffers into the model, and checks of what they name."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from joiner.manifests import rules
from joiner.manifests.dialects.common import strip_export
from joiner.manifests.findings import Findings, did_you_mean
from joiner.manifests.schema import policies as schema
from joiner.manifests.schema.cluster import ClusterSpec
from joiner.manifests.schema.node_pool import cron_fields
from joiner.manifests.tree import Map
from joiner.manifests.validation import validate
from joiner.model.config.cluster import Cluster
from joiner.model.config.headroom import CapacityBuffer, PodTemplate, shape_in
from joiner.model.config.node_pool import NodePool
from joiner.model.config.policies import Rollout, Sleep, SpotShare, Surge, Window
from joiner.model.config.pricing import UNBOUNDED, Commitment, Overlay
from joiner.model.ec2.catalog import ON_DEMAND, SPOT, InstanceType
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import CPU, HOURLY_COST, MICRODOLLARS, NODES, Resources, parse_amount, parse_duration
from joiner.model.k8s.requirements import Requirement

_HEADROOM_NAMESPACE = "joiner"


def with_policies(cluster: Cluster, spec: ClusterSpec) -> Cluster:
    rollout = spec.rollout
    return replace(
        cluster,
        sleeps=tuple(
            Sleep(window, tuple(each.pools), parse_duration(each.drain_timeout))
            for each in spec.sleep
            if (window := _window(each, spec))
        ),
        spot_shares={
            name: SpotShare(each.spot_percent, each.on_demand_floor * 1000)
            for name, each in spec.pools.items()
            if each.spot_percent is not None or each.on_demand_floor
        },
        commitments=tuple(sorted(_commitments(spec.commitments), key=lambda each: (not each.zone, -each.discount))),
        buffers=tuple(_headroom(spec)),
        surge=Surge(tuple(sorted(set(spec.surge.namespaces))), parse_duration(spec.surge.timeout)),
        rollout=Rollout(
            parse_duration(rollout.min_image_age),
            None if rollout.canary is None else parse_duration(rollout.canary),
            rollout.make_room_for_daemon_sets,
        ),
        zones_to_leave=tuple(spec.zones.leave),
        follows_zonal_shift=spec.zones.follow_zonal_shift,
    )


def check(
    spec: Map, cluster: Cluster, pools: Sequence[NodePool], types: Mapping[str, InstanceType], findings: Findings
) -> None:
    """A name that matches nothing would silently do nothing."""
    names = [pool.name for pool in pools]
    for listed in (each.seq("pools") for each in spec.seq("sleep").maps() if not cluster.live_pools):
        for index, name in ((index, name) for index, name in enumerate(listed) if name not in names):
            findings.error(listed.where(index), f"there is no such pool{did_you_mean(str(name), names) or '; add it'}")
    known = {"instanceType": set(types), "family": {name.partition(".")[0] for name in types}}
    for each, key in ((each, key) for each in spec.seq("commitments").maps() for key in known):
        if (name := each.text(key)) and name not in known[key]:
            fix = did_you_mean(name, known[key]) or "; check its name"
            findings.warning(each.where(key), f"the catalogue has no {name}{fix}")
    for index, zone in enumerate(cluster.zones_to_leave):
        if cluster.region and "-az" not in zone and not zone.startswith(cluster.region):
            findings.error(spec.at("zones").seq("leave").where(index), f"{zone} is not in {cluster.region}")
    for pool in pools:
        settings = spec.at("pools", pool.name)
        for each in settings.seq("headroom").maps():
            rules.check_limits(each.at("requests"), findings)
        about = [each for each in pool.requirements if each.key == labels.CAPACITY_TYPE]
        lacking = [market for market in (SPOT, ON_DEMAND) if not all(each.allows(market) for each in about)]
        if pool.name in cluster.spot_shares and lacking:
            where = settings.where("spotPercent" if "spotPercent" in settings else "onDemandFloor")
            findings.warning(where, f"has no effect, as the pool does not allow {lacking[0]}; allow both")


def overlays(documents: Sequence[Map], findings: Findings) -> tuple[Overlay, ...]:
    """The heaviest first, and at equal weights the last by name, as in Karpenter."""
    found = []
    for document in documents:
        strip_export(document, findings)
        if source := validate(schema.NodeOverlay, document, findings):
            found.append((source.spec.weight, source.metadata.name, _overlay(source.metadata.name, source.spec)))
    return tuple(each[2] for each in sorted(found, key=lambda each: each[:2], reverse=True))


def buffers(
    documents: Sequence[Map], templates: Mapping[str, PodTemplate], findings: Findings
) -> Iterator[CapacityBuffer]:
    """A PodTemplate among the manifests need not be in the cluster."""
    for document in documents:
        namespace = document.at("metadata").text("namespace")
        document.at("metadata").pop("namespace", None)
        strip_export(document, findings)
        source = validate(schema.CapacityBuffer, document, findings)
        rules.check_limits(document.at("spec", "limits"), findings)
        if namespace:
            document.at("metadata").put("namespace", namespace)
        if source and (reference := source.spec.scalable_ref or source.spec.pod_template_ref):
            spec, kind = source.spec, getattr(reference, "kind", "PodTemplate")
            own = CapacityBuffer(namespace or "default", source.metadata.name, spec.replicas, spec.percentage)
            own = replace(own, limits=_amounts(spec.limits), source=(kind, reference.name))
            yield replace(own, template=templates.get(own.source_key)) if spec.pod_template_ref else own


def _overlay(name: str, spec: schema.NodeOverlaySpec) -> Overlay:
    wanted = (Requirement(labels.SYNONYMS.get(r.key, r.key), r.operator, tuple(r.values)) for r in spec.requirements)
    overlay, change = Overlay(name, tuple(wanted), capacity=_amounts(spec.capacity)), spec.price_adjustment
    if spec.price is not None:
        return replace(overlay, factor=0, surcharge=float(spec.price))
    if change and change.endswith("%"):
        return replace(overlay, factor=1 + float(change[:-1]) / 100)
    return replace(overlay, factor=1, surcharge=float(change)) if change else overlay


def _window(source: schema.Scheduled, spec: ClusterSpec) -> Window | None:
    if source.opens is None or source.until is None:
        return None
    return Window(cron_fields(source.opens), cron_fields(source.until), source.time_zone or spec.time_zone)


def _headroom(spec: ClusterSpec) -> Iterator[CapacityBuffer]:
    for pool, settings in spec.pools.items():
        for number, each in enumerate(settings.headroom, 1):
            template = PodTemplate(shape_in(pool, _amounts(each.requests)))
            name = f"{pool}:{number}" if len(settings.headroom) > 1 else pool
            yield CapacityBuffer(
                _HEADROOM_NAMESPACE, name, each.replicas, None, {}, _window(each, spec), pool, template
            )


def _commitments(sources: Sequence[schema.Commitment]) -> Iterator[Commitment]:
    names = [each.instance_type or each.family for each in sources]
    for index, (covered, each) in enumerate(zip(names, sources, strict=True)):
        amounts = {NODES: each.count, CPU: (each.cpu or 0) * 1000, HOURLY_COST: (each.hourly_cost or 0) * MICRODOLLARS}
        unit, amount = next(((unit, amount) for unit, amount in amounts.items() if amount), (NODES, UNBOUNDED))
        name = f"{covered}:{names[: index + 1].count(covered)}" if names.count(covered) > 1 else covered
        expiry = None if each.expires is None else schema.moment(each.expires)
        yield Commitment(
            name, covered, (each.discount_percent or 100) / 100, unit, max(round(amount), 1), each.zone, expiry
        )


def _amounts(source: Mapping[str, str]) -> Resources:
    return {name: parse_amount(name, value) for name, value in source.items()}
