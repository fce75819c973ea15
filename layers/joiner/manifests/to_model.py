"""Builds the model's NodePool, NodeClass and Cluster from validated v1 manifests."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from pydantic import BaseModel

from joiner.manifests.schema import cluster as cluster_schema
from joiner.manifests.schema import kubelet as kubelet_schema
from joiner.manifests.schema import node_class as class_schema
from joiner.manifests.schema import node_pool as pool_schema
from joiner.manifests.schema.base import seconds_or_never
from joiner.model.config.cluster import Cluster, Mode, Scoring, Thresholds
from joiner.model.config.deployment import Deployment
from joiner.model.config.node_class import STACK_ROLE, BlockDevice, Interface, Kubelet, NodeClass, Selector
from joiner.model.config.node_pool import DisruptionBudget, NodePool
from joiner.model.config.policies import Standby
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import (
    GIB,
    HOURLY_COST,
    MICRODOLLARS,
    Resources,
    divide_rounding_up,
    parse_amount,
    parse_duration,
    parse_thousandths,
)
from joiner.model.k8s.requirements import Requirement
from joiner.model.k8s.taints import Taint

# Marks a pool that was converted from a Provisioner, whose nodes keep the provisioner-name label. It is an annotation
# because v1 forbids that label in a template.
PROVISIONER_ANNOTATION = "joiner.dev/provisioner-name"
# v1 requires consolidateAfter in a disruption block. With this annotation, "0s" counts as unset, and so as adaptive.
ADAPTIVE_ANNOTATION = "joiner.dev/adaptive-consolidate-after"

_MAX_HOURLY_COST = 2**62  # microdollars; keeps a huge limit within a 64-bit integer


def node_pool(manifest: pool_schema.NodePool) -> NodePool:
    """Returns the model's pool, with durations in seconds and limits as integers."""
    template = manifest.spec.template
    disruption = manifest.spec.disruption
    node_labels = dict(template.metadata.labels)
    if PROVISIONER_ANNOTATION in manifest.metadata.annotations:
        node_labels[labels.PROVISIONER_NAME] = manifest.metadata.name
    return NodePool(
        name=manifest.metadata.name,
        node_class=template.spec.node_class_ref.name,
        requirements=tuple(
            Requirement(requirement.key, requirement.operator, tuple(requirement.values))
            for requirement in template.spec.requirements
        ),
        min_values=_min_values(template.spec.requirements),
        labels=node_labels,
        annotations=template.metadata.annotations,
        taints=_taints(template.spec.taints),
        startup_taints=_taints(template.spec.startup_taints),
        weight=manifest.spec.weight or 0,
        limits=_limits(manifest.spec.limits),
        consolidation_policy=disruption.consolidation_policy,
        consolidate_after=seconds_or_never(disruption.consolidate_after),
        is_adaptive=_has_adaptive_consolidate_after(manifest),
        expire_after=seconds_or_never(template.spec.expire_after),
        termination_grace_period=seconds_or_never(template.spec.termination_grace_period or "Never"),
        budgets=tuple(map(_budget, disruption.budgets)),
        replicas=manifest.spec.replicas,
    )


def _min_values(requirements: Iterable[pool_schema.Requirement]) -> dict[str, int]:
    """Returns the largest minValues of each label key."""
    by_key: dict[str, int] = {}
    for requirement in requirements:
        if requirement.min_values:
            by_key[requirement.key] = max(requirement.min_values, by_key.get(requirement.key, 0))
    return by_key


def _taints(taints: Iterable[pool_schema.Taint]) -> tuple[Taint, ...]:
    return tuple(Taint(taint.key, taint.effect, taint.value) for taint in taints)


def _has_adaptive_consolidate_after(manifest: pool_schema.NodePool) -> bool:
    """Whether consolidateAfter is unset, or is zero and marked as unset by ADAPTIVE_ANNOTATION."""
    disruption = manifest.spec.disruption
    if "consolidate_after" not in disruption.model_fields_set:
        return True
    is_annotated = str(manifest.metadata.annotations.get(ADAPTIVE_ANNOTATION)).lower() == "true"
    return is_annotated and seconds_or_never(disruption.consolidate_after) == 0


def _budget(budget: pool_schema.Budget) -> DisruptionBudget:
    reasons = tuple(budget.reasons)
    if budget.schedule is None or budget.duration is None:
        return DisruptionBudget(budget.nodes, reasons)
    return DisruptionBudget(
        budget.nodes, reasons, pool_schema.cron_expression(budget.schedule), parse_duration(budget.duration)
    )


def _limits(quantities: Mapping[str, str]) -> Resources:
    """Parses a pool's or the cluster's limits. hourlyCost is written in dollars and kept in microdollars."""
    limits = {}
    for name, quantity in quantities.items():
        if name == HOURLY_COST:
            limits[name] = min(parse_thousandths(quantity) * MICRODOLLARS // 1000, _MAX_HOURLY_COST)
        else:
            limits[name] = parse_amount(name, quantity)
    return limits


def node_class(manifest: class_schema.EC2NodeClass) -> NodeClass:
    """Returns the model's node class, which holds only a hash of the user data."""
    spec = manifest.spec
    # An alias such as al2023@latest is always the only term.
    alias_prefix, _, release = spec.ami_selector_terms[0].alias.partition("@")
    alias_family = next((family for family in class_schema.FAMILIES if family.lower() == alias_prefix), "")
    return NodeClass(
        name=manifest.metadata.name,
        family=spec.ami_family or alias_family,
        alias=(alias_family, release) if release else None,
        images=() if release else tuple(map(_selector, spec.ami_selector_terms)),
        subnets=tuple(map(_selector, spec.subnet_selector_terms)),
        security_groups=tuple(map(_selector, spec.security_group_selector_terms)),
        role=spec.role or STACK_ROLE,
        instance_profile=spec.instance_profile or "",
        tags=spec.tags,
        kubelet=kubelet(spec.kubelet),
        user_data_hash=hashlib.sha256(spec.user_data.encode()).hexdigest() if spec.user_data else "",
        block_devices=tuple(map(_block_device, spec.block_device_mappings)),
        instance_store_raid=spec.instance_store_policy == "RAID0",
        metadata_options=ec2_parameters(spec.metadata_options),
        connection_tracking=ec2_parameters(spec.connection_tracking),
        cpu_options=ec2_parameters(spec.cpu_options),
        detailed_monitoring=spec.detailed_monitoring,
        public_address=spec.associate_public_ip_address,
        prefix_count=spec.ip_prefix_count,
        interfaces=tuple(
            Interface(interface.network_card_index, interface.device_index, interface.interface_type)
            for interface in spec.network_interfaces
        ),
        placement_group=_selector(spec.placement_group_selector) if spec.placement_group_selector else None,
        context=spec.context,
        reservations=tuple(
            Selector(term.id, tags=term.tags, owner=term.owner_id, match_criteria=term.instance_match_criteria or "")
            for term in spec.capacity_reservation_selector_terms
            if term.id or term.tags or term.instance_match_criteria
        ),
    )


def kubelet(block: kubelet_schema.Kubelet) -> Kubelet:
    """Returns the model's kubelet settings. The fields that are only passed through to the node go in `other`."""
    fields = block.model_dump(include=set(kubelet_schema.Kubelet.model_fields))
    fields["cluster_dns"] = tuple(block.cluster_dns)
    return Kubelet(**fields, other=block.model_extra or {})


def ec2_parameters(block: BaseModel) -> dict[str, Any]:
    """Returns a block's non-null fields under the EC2 API's names, which are the Python names in PascalCase."""
    return {
        "".join(map(str.capitalize, name.split("_"))): value
        for name, value in block.model_dump(exclude_none=True).items()
    }


def _selector(term: class_schema.Term) -> Selector:
    return Selector(**term.model_dump(exclude={"alias"}))


def _block_device(mapping: class_schema.BlockDeviceMapping) -> BlockDevice:
    ebs = ec2_parameters(mapping.ebs)
    if mapping.ebs.volume_size:
        ebs["VolumeSize"] = divide_rounding_up(parse_amount("bytes", mapping.ebs.volume_size), GIB)
    return BlockDevice(mapping.device_name, ebs, mapping.root_volume)


def cluster(manifest: cluster_schema.Cluster) -> Cluster:
    """Returns the model's Cluster without its policies, which `policies.with_policies` adds."""
    spec = manifest.spec
    pool_modes = {name: Mode(settings.mode) for name, settings in spec.pools.items() if settings.mode}
    return Cluster(
        name=manifest.metadata.name,
        region=spec.region,
        account=spec.account,
        version=spec.kubernetes_version,
        shadow={spec.mode, *pool_modes.values()} == {Mode.SHADOW},  # only if no pool has another mode
        mode=Mode(spec.mode),
        pool_modes=pool_modes,
        live_pools=spec.live_pools.enabled,
        triggers=tuple(dict.fromkeys(spec.triggers)),
        limits=_limits(spec.limits),
        pool_limits={name: _limits(settings.limits) for name, settings in spec.pools.items()},
        prefix_delegation=spec.prefix_delegation,
        reserved_enis=spec.reserved_enis,
        has_overlay_network=spec.pod_network == "overlay",
        ignores_preferences=spec.preference_policy == "Ignore",
        relaxes_min_values=spec.min_values_policy == "BestEffort",
        vm_memory_overhead=spec.vm_memory_overhead_percent,
        ipv6=spec.ip_family == "IPv6",
        time_zone=spec.time_zone,
        forceful_expiry=spec.expiry == "forceful",
        repair=spec.repair,
        node_fee=spec.node_fee,
        join_wait=parse_duration(spec.join_wait),
        deployment=_deployment(spec),
        rebalanced=tuple(name for name, settings in spec.pools.items() if settings.replace_on_rebalance),
        thresholds={name: _thresholds(settings) for name, settings in spec.pools.items()},
        binds_pods=spec.placement == "bind",
        scoring=Scoring(most_allocated=spec.scheduler.scoring == "MostAllocated"),
        performance_pools=tuple(name for name, pool in spec.pools.items() if pool.optimize_for == "performance"),
        min_cpu_speeds={name: pool.min_cpu_speed for name, pool in spec.pools.items() if pool.min_cpu_speed},
        standby={
            name: Standby(standby.nodes, standby.instance_type, tuple(standby.images))
            for name, pool in spec.pools.items()
            if (standby := pool.standby) and standby.nodes
        },
    )


def _deployment(spec: cluster_schema.ClusterSpec) -> Deployment:
    """Returns the Cluster's settings for deploying Joiner's own stack."""
    fields = {
        **spec.existing.model_dump(),
        **spec.model_dump(include={"network", "alarm_topic", "log_retention_days", "tags", "otlp"}),
        "applies_rbac": spec.rbac == "stack",
        "live_roles": spec.live_pools.node_roles,
        "live_parameters": spec.live_pools.ssm_parameters,
    }
    return msgspec.convert(fields, Deployment)


def _thresholds(settings: cluster_schema.PoolSettings) -> Thresholds:
    if settings.min_saving_per_pod is None:
        return Thresholds(utilization=settings.utilization_threshold)
    return Thresholds(settings.min_saving_per_pod, settings.utilization_threshold, is_saving_fixed=True)
