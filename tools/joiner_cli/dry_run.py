"""Asks EC2 whether it would launch a node for a pool, for `joiner doctor`.

A dry run of CreateFleet checks only the right to create a fleet. The fleet then runs its instances with the caller's
rights, so a dry run of RunInstances follows. That one finds a denial of RunInstances or of PassRole.
"""

import uuid

from msgspec.structs import replace

from joiner.aws import fleet, templates
from joiner.aws.clients import Aws, AwsError, Json
from joiner.aws.tags import specifications as tag_specifications
from joiner.aws.tags import with_cost_tags
from joiner.bootstrap import user_data
from joiner.model import allocatable
from joiner.model.config.cluster import Cluster, Config
from joiner.model.config.node_class import ResolvedClass
from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import SPOT, Catalog, Offering
from joiner.model.ec2.create_fleet import Override
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import CPU, MEMORY, MIB, PODS
from joiner.model.k8s.taints import Toleration
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.state import bucket
from joiner_cli.deployed import Deployed
from joiner_cli.eks_cluster import EksCluster
from joiner_local import bundled_types

_SHAPE = PodShape(((CPU, 10), (MEMORY, 16 * MIB), (PODS, 1)), tolerations=(Toleration(operator="Exists"),))
# A pending pod that fits any node and tolerates every taint. Planning for this pod gives one node to launch.
PROBE_POD = Pod("default", "joiner-smoke", _SHAPE, unschedulable=True)


def try_launch(
    eks: EksCluster,
    config: Config,
    resolved: dict[str, ResolvedClass],
    pool: NodePool,
    joiner: Deployed | None,
    now: float,
) -> str | None:
    """Returns why the pool could not launch a node, or None if both dry runs succeed.

    A dry run needs a real launch template, so a template is created and then deleted.
    """
    snapshot = _snapshot_for(eks, config, resolved, pool, joiner, now)
    plan = planner.plan_launches(snapshot)
    if not plan.launch:
        return plan.unschedulable[0].reasons_by_pool[pool.name]
    (node,) = plan.launch
    offering = node.offerings[0]
    node_template = snapshot.node_templates[pool.name]
    node_class = node_template.node_class
    instance_type = snapshot.catalog.types[offering.instance_type]
    image = node_template.image(instance_type)
    assert image is not None

    kubelet = allocatable.kubelet_settings(node_class, instance_type, snapshot.cluster)
    class_user_data = config.user_data.get(node_class.name, "")
    full_user_data = user_data.render(node_template, node.chosen_labels, kubelet, eks.control_plane, class_user_data)
    profile = templates.instance_profile(joiner.settings.profile_prefix if joiner else "", node_class, snapshot.cluster)
    template_data = templates.launch_template_data(
        node_template, node.chosen_labels, full_user_data, profile, offering, efa_cards=()
    )
    if joiner is None:
        del template_data["IamInstanceProfile"]  # the stack has not created the profile yet

    template_name = f"joiner/doctor-{uuid.uuid4().hex}"
    client_token = template_name[-32:]
    tags = templates.pool_tags(node_template)
    subnet = node_template.subnets[offering.zone]
    override = Override(template_name, instance_type.name, offering.zone, subnet.id, image.id)
    capacity = node_template.reservation(offering) or offering.capacity_type
    templates.ensure(eks.aws, template_name, template_data, tags)
    tags = with_cost_tags(tags)
    try:
        request = fleet.build_request(client_token, [override], capacity, 1, tags, node_class.context)
        if problem := _dry_run(eks.aws, "create_fleet", request):
            return problem
        return _dry_run(eks.aws, "run_instances", _instance_request(override, template_data, offering, tags))
    finally:
        templates.delete(eks.aws, template_name)


def _dry_run(aws: Aws, operation: str, request: Json) -> str | None:
    """Returns why EC2 would refuse the request, or None if it would not."""
    try:
        aws.call("ec2", operation, DryRun=True, **request)
    except AwsError as error:
        return None if error.code == "DryRunOperation" else str(error)  # EC2 reports success as this error
    return "EC2 did not treat the request as a dry run"


def _instance_request(override: Override, template_data: Json, offering: Offering, tags: dict[str, str]) -> Json:
    """Returns the RunInstances request for the instance that a fleet would launch from the override."""
    request: Json = {
        "LaunchTemplate": {"LaunchTemplateName": override.template, "Version": "1"},
        "ImageId": override.image,
        "InstanceType": override.instance_type,
        "MinCount": 1,
        "MaxCount": 1,
        # EC2 takes no SubnetId beside network interfaces, and the template has those.
        "NetworkInterfaces": [
            interface | {"SubnetId": override.subnet} for interface in template_data["NetworkInterfaces"]
        ],
        "TagSpecifications": tag_specifications(tags, "instance", "volume"),
    }
    if offering.capacity_type == SPOT:
        request["InstanceMarketOptions"] = {"MarketType": SPOT}
    return request


def _snapshot_for(
    eks: EksCluster,
    config: Config,
    resolved: dict[str, ResolvedClass],
    pool: NodePool,
    joiner: Deployed | None,
    now: float,
) -> Snapshot:
    """Returns a snapshot with only the pool and the probe pod.

    The question is whether EC2 would launch, so every mode, limit and policy is left out.
    """
    catalog = bucket.read_catalog(joiner.aws, joiner.settings.bucket) if joiner else None
    if not catalog:
        zones = sorted({subnet.zone for subnet in resolved[pool.node_class].subnets})
        catalog = Catalog(bundled_types.types(zones))
    cluster = Cluster(
        config.cluster.name,
        eks.aws.region,
        version=config.cluster.version,
        prefix_delegation=config.cluster.prefix_delegation,
        ipv6=eks.control_plane.ipv6,
        deployment=config.cluster.deployment,
    )
    unlimited_pool = replace(pool, limits={}, replicas=None)
    return Snapshot(now, cluster, (unlimited_pool,), config.classes, resolved, catalog, pods=(PROBE_POD,))
