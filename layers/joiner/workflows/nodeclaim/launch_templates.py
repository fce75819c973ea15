"""EC2 launch templates: created on first use, reused, and deleted after a day without use."""

from functools import partial

from msgspec.structs import replace

from joiner.aws import templates
from joiner.aws.clients import AwsError
from joiner.bootstrap.user_data import render
from joiner.model import allocatable
from joiner.model.ec2.create_fleet import Override
from joiner.model.plan import NewNode
from joiner.model.records.node_claims import LaunchTemplateUse
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim.transitions import needs_efa
from joiner.state.lease import Lease
from joiner.workflows.observe.snapshot import UserData
from joiner.workflows.runtime.runtime import Runtime

IDLE_SECONDS = 24 * 3600
_RECORD_USE_SECONDS = 3600  # how often a template that is in use has its use recorded, and its existence checked
_CLEAN_UP_SECONDS = 3600
_DELETES_PER_PASS = 50
_MAX_TEMPLATES_PER_FLEET = 50  # CreateFleet's limit


def fleet_overrides(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, node: NewNode, user_data: UserData
) -> list[Override]:
    """Returns a CreateFleet override for each of the node's offerings, and creates the launch templates they name.

    Instance types share a template unless their kubelet settings or EFA interfaces differ. The AMI is in the override.
    """
    node_template = snapshot.node_templates[node.pool]
    node_class = node_template.node_class
    class_user_data = user_data.get(node_class.name, "")
    profile = templates.instance_profile(runtime.settings.profile_prefix, node_class, snapshot.cluster)
    has_efa = needs_efa(node)
    template_names: dict[str, str] = {}  # by variant
    overrides = []
    for offering in node.offerings:
        instance_type = snapshot.catalog.types[offering.instance_type]
        kubelet = allocatable.kubelet_settings(node_class, instance_type, snapshot.cluster)
        efa_cards = instance_type.efa_cards if has_efa else []
        variant = repr((kubelet, efa_cards))
        if variant not in template_names:
            if len(template_names) == _MAX_TEMPLATES_PER_FLEET:
                continue
            rendered = render(node_template, node.chosen_labels, kubelet, runtime.control_plane, class_user_data)
            template = templates.launch_template_data(
                node_template, node.chosen_labels, rendered, profile, offering, efa_cards
            )
            template_names[variant] = _ensure(runtime, lease, template, templates.pool_tags(node_template))
        image = node_template.image(instance_type)
        assert image is not None  # the plan's validation has checked this
        subnet = node_template.subnets[offering.zone]
        overrides.append(Override(template_names[variant], instance_type.name, offering.zone, subnet.id, image.id))
    return overrides


def forget(runtime: Runtime, name: str) -> None:
    """Makes the next launch that needs this template create it again."""
    runtime.cooldowns.clear(name)


def clean_up(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    """Deletes idle templates, once an hour. The lease keeps any launch from starting to use a template meanwhile."""
    try:
        runtime.cooldowns.once("template clean-up", _CLEAN_UP_SECONDS, partial(_delete_idle, runtime, lease, snapshot))
    except AwsError as error:
        runtime.telemetry.warning("Launch templates not cleaned up", error=str(error))


def _ensure(runtime: Runtime, lease: Lease, template: dict[str, object], tags: dict[str, str]) -> str:
    """Returns the template's name. At most once an hour, records the template's use and creates it if it is missing."""
    name = templates.name_of(template)

    def record_and_create() -> None:
        now = runtime.clock.now()
        last_use = runtime.table.get(LaunchTemplateUse, name)
        lease.commit([replace(last_use, used_at=now) if last_use else LaunchTemplateUse(id=name, used_at=now)])
        templates.ensure(runtime.aws, name, template, tags)

    runtime.cooldowns.once(name, _RECORD_USE_SECONDS, record_and_create)
    return name


def _delete_idle(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    if snapshot.state.launches or snapshot.state.unreadable:
        return  # a request that is still to be resent needs its templates
    uses = {use.id: use for use in snapshot.state.templates}
    created_at = templates.owned(runtime.aws, runtime.settings.cluster)
    last_used_at = created_at | {name: use.used_at for name, use in uses.items()}
    idle = [name for name, used_at in last_used_at.items() if snapshot.now > used_at + IDLE_SECONDS]
    for name in idle[:_DELETES_PER_PASS]:
        lease.renew_if_due()
        templates.delete(runtime.aws, name)
        if name in uses:
            lease.commit(delete=[uses[name]])
