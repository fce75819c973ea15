"""The launch templates that a launch needs: made on first use, reused, and deleted once they lie idle."""

from functools import partial

from msgspec.structs import replace

from joiner.aws import templates
from joiner.aws.clients import AwsError
from joiner.bootstrap import user_data
from joiner.model import allocatable
from joiner.model.ec2.create_fleet import Override
from joiner.model.k8s.quantities import EFA
from joiner.model.plan import NewNode
from joiner.model.records.node_claims import TemplateUse
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim.transitions import needs_efa
from joiner.state.lease import Lease
from joiner.workflows.observe import live_pools
from joiner.workflows.runtime.runtime import Runtime

IDLE_SECONDS = 24 * 3600
_NOTE_SECONDS = 3600  # how often a template's use is noted, and how often idle ones are looked for
_DELETES_PER_PASS = 50
_MAX_PER_FLEET = 50


def overrides(runtime: Runtime, lease: Lease, snapshot: Snapshot, node: NewNode) -> list[Override]:
    """Types share a template unless their kubelet settings or interfaces differ. The image is part of the override."""
    node_template = snapshot.node_templates[node.pool]
    own = live_pools.user_data(runtime, node_template.node_class)
    profile = templates.instance_profile(runtime.settings.profile_prefix, node_template.node_class, snapshot.cluster)
    with_efa = needs_efa(node)
    names: dict[str, str] = {}
    result = []
    for offering in node.offerings:
        kind = snapshot.catalog.types[offering.instance_type]
        kubelet = allocatable.kubelet_settings(node_template.node_class, kind, snapshot.cluster)
        efas = kind.devices[EFA] if with_efa else 0
        if (variant := repr((kubelet, efas))) not in names:
            if len(names) == _MAX_PER_FLEET:
                continue
            boot = user_data.render(node_template, node.chosen_labels, kubelet, runtime.control_plane, own)
            template = templates.data(node_template, node.chosen_labels, boot, profile, offering, efas)
            name = names[variant] = templates.name_of(template)
            runtime.cache.get(
                name, _NOTE_SECONDS, partial(_create, runtime, lease, template, templates.pool_tags(node_template))
            )
        image = node_template.image(kind)
        assert image is not None  # the checker has seen to it
        result.append(
            Override(names[variant], kind.name, offering.zone, node_template.subnets[offering.zone].id, image.id)
        )
    return result


def clean_up(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    """Under the lease, so that no launch can pick a template up meanwhile."""
    try:
        runtime.cache.get("template clean-up", _NOTE_SECONDS, partial(_delete_idle, runtime, lease, snapshot))
    except AwsError as error:
        runtime.telemetry.warning("Launch templates not cleaned up", error=str(error))


def _create(runtime: Runtime, lease: Lease, template: dict[str, object], own_tags: dict[str, str]) -> None:
    name, now = templates.name_of(template), runtime.clock.now()
    noted = runtime.table.get(TemplateUse, name)
    lease.commit([replace(noted, used_at=now) if noted else TemplateUse(id=name, used_at=now)])
    templates.ensure(runtime.aws, name, template, own_tags)


def _delete_idle(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    if snapshot.state.launches or snapshot.state.unreadable:
        return  # a request that is still to be resent needs its templates
    noted = {record.id: record for record in snapshot.state.templates}
    last_used = templates.owned(runtime.aws, runtime.settings.cluster) | {
        name: each.used_at for name, each in noted.items()
    }
    for name in [name for name, moment in last_used.items() if snapshot.now > moment + IDLE_SECONDS][
        :_DELETES_PER_PASS
    ]:
        lease.renew_if_due()
        templates.delete(runtime.aws, name)
        if name in noted:
            lease.commit(delete=[noted[name]])
