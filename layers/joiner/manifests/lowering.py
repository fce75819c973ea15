"""Validated v1 documents into the model."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec
from pydantic import BaseModel

from joiner.manifests.schema import cluster as cluster_schema
from joiner.manifests.schema import kubelet as kubelet_schema
from joiner.manifests.schema import node_class, node_pool
from joiner.manifests.schema.base import seconds_or_never
from joiner.model.config.cluster import Cluster, Mode, Thresholds
from joiner.model.config.deployment import Deployment
from joiner.model.config.node_class import STACK_ROLE, BlockDevice, Interface, Kubelet, NodeClass, Selector
from joiner.model.config.node_pool import Budget, NodePool
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import (
    GIB,
    HOURLY_COST,
    MICRODOLLARS,
    Resources,
    parse_amount,
    parse_duration,
    parse_thousandths,
)
from joiner.model.k8s.requirements import Requirement
from joiner.model.k8s.taints import Taint

# v1 forbids the label itself in a template, so a converted Provisioner keeps its old name in this annotation.
PROVISIONER_ANNOTATION = "joiner.dev/provisioner-name"
# v1 requires consolidateAfter in a disruption block. Beside "0s", this annotation says that it is meant as unset.
ADAPTIVE_ANNOTATION = "joiner.dev/adaptive-consolidate-after"


def pool(source: node_pool.NodePool) -> NodePool:
    template, disruption = source.spec.template, source.spec.disruption
    own = dict(template.metadata.labels)
    if PROVISIONER_ANNOTATION in source.metadata.annotations:
        own[labels.PROVISIONER_NAME] = source.metadata.name
    min_values: dict[str, int] = {}
    for each in template.spec.requirements:
        if each.min_values:
            min_values[each.key] = max(each.min_values, min_values.get(each.key, 0))
    wait, is_unset = (
        seconds_or_never(disruption.consolidate_after),
        "consolidate_after" not in disruption.model_fields_set,
    )
    return NodePool(
        name=source.metadata.name,
        node_class=template.spec.node_class_ref.name,
        requirements=tuple(
            Requirement(each.key, each.operator, tuple(each.values)) for each in template.spec.requirements
        ),
        min_values=min_values,
        labels=own,
        annotations=template.metadata.annotations,
        taints=tuple(Taint(each.key, each.effect, each.value) for each in template.spec.taints),
        startup_taints=tuple(Taint(each.key, each.effect, each.value) for each in template.spec.startup_taints),
        weight=source.spec.weight or 0,
        limits=_limits(source.spec.limits),
        consolidation_policy=disruption.consolidation_policy,
        consolidate_after=wait,
        is_adaptive=is_unset
        or (str(source.metadata.annotations.get(ADAPTIVE_ANNOTATION)).lower() == "true" and wait == 0),
        expire_after=seconds_or_never(template.spec.expire_after),
        termination_grace_period=seconds_or_never(template.spec.termination_grace_period or "Never"),
        budgets=tuple(map(_budget, disruption.budgets)),
        replicas=source.spec.replicas,
    )


def ec2_node_class(source: node_class.EC2NodeClass) -> NodeClass:
    spec = source.spec
    alias_family, _, release = spec.ami_selector_terms[0].alias.partition("@")
    alias_family = next((name for name in node_class.FAMILIES if name.lower() == alias_family), "")
    return NodeClass(
        name=source.metadata.name,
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
        metadata_options=for_ec2(spec.metadata_options),
        connection_tracking=for_ec2(spec.connection_tracking),
        cpu_options=for_ec2(spec.cpu_options),
        detailed_monitoring=spec.detailed_monitoring,
        public_address=spec.associate_public_ip_address,
        prefix_count=spec.ip_prefix_count,
        interfaces=tuple(
            Interface(each.network_card_index, each.device_index, each.interface_type)
            for each in spec.network_interfaces
        ),
        placement_group=_selector(spec.placement_group_selector) if spec.placement_group_selector else None,
        context=spec.context,
        reservations=tuple(
            Selector(each.id, tags=each.tags, owner=each.owner_id, match_criteria=each.instance_match_criteria or "")
            for each in spec.capacity_reservation_selector_terms
            if each.id or each.tags or each.instance_match_criteria
        ),
    )


def kubelet(source: kubelet_schema.Kubelet) -> Kubelet:
    known = source.model_dump(include=set(kubelet_schema.Kubelet.model_fields))
    known["cluster_dns"] = tuple(source.cluster_dns)
    return Kubelet(**known, other=source.model_extra or {})


def cluster(source: cluster_schema.Cluster) -> Cluster:
    spec = source.spec
    modes = {name: Mode(settings.mode) for name, settings in spec.pools.items() if settings.mode}
    return Cluster(
        name=source.metadata.name,
        region=spec.region,
        account=spec.account,
        version=spec.kubernetes_version,
        shadow={spec.mode, *modes.values()} == {Mode.SHADOW},
        mode=Mode(spec.mode),
        pool_modes=modes,
        live_pools=spec.live_pools.enabled,
        triggers=tuple(dict.fromkeys(spec.triggers)),
        limits=_limits(spec.limits),
        pool_limits={name: _limits(settings.limits) for name, settings in spec.pools.items()},
        prefix_delegation=spec.prefix_delegation,
        ipv6=spec.ip_family == "IPv6",
        time_zone=spec.time_zone,
        forceful_expiry=spec.expiry == "forceful",
        repair=spec.repair,
        node_fee=spec.node_fee,
        join_wait=parse_duration(spec.join_wait),
        deployment=msgspec.convert(
            spec.existing.model_dump()
            | spec.model_dump(include={"network", "alarm_topic", "log_retention_days"})
            | {"applies_rbac": spec.rbac == "stack"}
            | {"live_roles": spec.live_pools.node_roles, "live_parameters": spec.live_pools.ssm_parameters},
            Deployment,
        ),
        rebalanced=tuple(name for name, settings in spec.pools.items() if settings.replace_on_rebalance),
        thresholds={name: _thresholds(settings) for name, settings in spec.pools.items()},
    )


def _thresholds(source: cluster_schema.PoolSettings) -> Thresholds:
    usual = Thresholds(utilization=source.utilization_threshold)
    return usual if source.min_saving_per_pod is None else Thresholds(source.min_saving_per_pod, usual.utilization)


def _limits(source: Mapping[str, str]) -> Resources:
    return {
        name: min(parse_thousandths(value) * MICRODOLLARS // 1000, 2**62)
        if name == HOURLY_COST
        else parse_amount(name, value)
        for name, value in source.items()
    }


def _budget(source: node_pool.Budget) -> Budget:
    if source.schedule is None or source.duration is None:
        return Budget(source.nodes, tuple(source.reasons))
    return Budget(
        source.nodes, tuple(source.reasons), node_pool.cron_fields(source.schedule), parse_duration(source.duration)
    )


def _selector(term: node_class.Term) -> Selector:
    return Selector(**term.model_dump(exclude={"alias"}))


def _block_device(source: node_class.BlockDeviceMapping) -> BlockDevice:
    ebs = for_ec2(source.ebs)
    if source.ebs.volume_size:
        ebs["VolumeSize"] = -(-parse_amount("bytes", source.ebs.volume_size) // GIB)
    return BlockDevice(source.device_name, ebs, source.root_volume)


def for_ec2(source: BaseModel) -> dict[str, Any]:
    """EC2's names for these fields are ours, in PascalCase."""
    return {
        "".join(map(str.capitalize, name.split("_"))): value
        for name, value in source.model_dump(exclude_none=True).items()
    }
