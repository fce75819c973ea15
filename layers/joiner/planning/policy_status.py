"""The state of each of the Cluster's policies, in words, for `joiner plan`, `status` and `explain`."""

from collections import Counter
from collections.abc import Iterator

from joiner.model.clock import rfc3339
from joiner.model.config.headroom import CapacityBuffer
from joiner.model.config.pricing import UNBOUNDED
from joiner.model.explanations import PolicyStatus
from joiner.model.k8s.quantities import describe
from joiner.model.plan import BlockCode, Plan
from joiner.model.scenario import Scenario, scenario_of
from joiner.model.snapshot import Snapshot
from joiner.planning.scheduling.spot_split import spot_split_of


def policy_statuses(snapshot: Snapshot, plan: Plan) -> tuple[PolicyStatus, ...]:
    """Returns a line for each policy that is set, as things stand before the plan is carried out."""
    scenario = scenario_of(snapshot)
    return (
        *_limits(scenario),
        *_spot_shares(scenario),
        *_static_pools(scenario),
        *_sleeps(snapshot),
        *_commitments(scenario),
        *_overlays(snapshot),
        *_headroom(snapshot, plan),
        *_surge(snapshot),
        *_steered_scale_in(snapshot),
        *_rollout(snapshot, plan),
        *_zones(snapshot),
    )


def _limits(scenario: Scenario) -> Iterator[PolicyStatus]:
    cluster = scenario.snapshot.cluster
    for pool, limits in ((None, cluster.limits), *cluster.pool_limits.items()):
        if not limits:
            continue
        nodes = scenario.usage_in_pool(pool) if pool else scenario.usage_by_claim.values()
        used = Counter[str]()
        for node in nodes:
            used.update(node.limit_usage)
        shares = [f"{used[name] / max(limit, 1):.0%} of {describe(name, limit)}" for name, limit in limits.items()]
        yield PolicyStatus("limits", pool, "; ".join(shares))


def _spot_shares(scenario: Scenario) -> Iterator[PolicyStatus]:
    for pool, share in scenario.snapshot.cluster.spot_shares.items():
        split = spot_split_of(scenario, pool)
        most = share.max_spot(split.total)
        state = f"{split.spot / 1000:g} of {split.total / 1000:g} vCPUs are spot, and up to {most / 1000:g} may be"
        yield PolicyStatus("spotShare", pool, state)


def _static_pools(scenario: Scenario) -> Iterator[PolicyStatus]:
    for pool in scenario.snapshot.pools:
        target = scenario.snapshot.pool_statuses[pool.name].target_nodes
        if target is not None:
            yield PolicyStatus("replicas", pool.name, f"{len(scenario.usage_in_pool(pool.name))} of {target} node(s)")


def _sleeps(snapshot: Snapshot) -> Iterator[PolicyStatus]:
    for sleep in snapshot.cluster.sleeps:
        next_change = rfc3339(sleep.window.next_change(snapshot.now))
        for pool in sleep.pools or (None,):
            if not sleep.window.is_open(snapshot.now):
                state = f"awake until {next_change}"
            elif snapshot.state.pauses.reason_for_pool(pool or "", snapshot.now):
                state = "awake for a pause"
            else:
                state = f"asleep until {next_change}"
            yield PolicyStatus("sleep", pool, state)


def _commitments(scenario: Scenario) -> Iterator[PolicyStatus]:
    for commitment in scenario.snapshot.cluster.commitments:
        unused = scenario.coverage.unused.get(commitment.name)
        if unused is None:
            state = "has expired"
        elif commitment.amount == UNBOUNDED:
            state = f"is {commitment.discount:.0%} off, with no limit"
        else:
            state = f"is {1 - unused / commitment.amount:.0%} used, of {describe(commitment.unit, commitment.amount)}"
        yield PolicyStatus("commitments", None, f"{commitment.name} {state}")


def _overlays(snapshot: Snapshot) -> Iterator[PolicyStatus]:
    for overlay in snapshot.cluster.overlays:
        effects = [] if overlay.factor is None else ["changes prices"]
        effects += [f"adds {describe(resource, amount)}" for resource, amount in overlay.capacity.items()]
        what = " and ".join(effects) or "changes nothing"
        where = " and ".join(map(str, overlay.requirements)) or "any type"
        yield PolicyStatus("NodeOverlay", None, f"{overlay.name} {what} for {where}")


def _headroom(snapshot: Snapshot, plan: Plan) -> Iterator[PolicyStatus]:
    for buffer in snapshot.cluster.buffers:
        yield PolicyStatus("headroom", buffer.pool or None, f"{buffer.name} {_buffer_state(snapshot, plan, buffer)}")


def _buffer_state(snapshot: Snapshot, plan: Plan, buffer: CapacityBuffer) -> str:
    template = buffer.resolve_template(snapshot.pod_templates)
    if template is None:
        return f"keeps no room, as there is no {' '.join(buffer.source)} in namespace {buffer.namespace} to read"
    if buffer.window and not buffer.window.is_open(snapshot.now):
        return f"keeps no room until {rfc3339(buffer.window.next_change(snapshot.now))}"
    if not snapshot.pool_statuses[buffer.pool].accepts_pods:
        return "keeps no room while its pool sleeps"

    unplaced = [
        entry
        for entry in plan.unschedulable_headroom
        if entry.pod.namespace == buffer.namespace and entry.pod.owner_name == buffer.name
    ]
    state = f"keeps room for {buffer.count(template, snapshot.now) - len(unplaced)} pod(s)"
    if unplaced:
        state += f", and lacks it for {len(unplaced)}: {unplaced[0].reason}"
    return state


def _surge(snapshot: Snapshot) -> Iterator[PolicyStatus]:
    opted_in = Counter(pod.namespace for pod in snapshot.pods if pod.asks_to_surge)
    namespaces = snapshot.cluster.surge.namespaces
    if namespaces:
        count = sum(opted_in[namespace] for namespace in namespaces)
        yield PolicyStatus("surge", None, f"{count} pod(s) in {', '.join(namespaces)} have opted in")
    if unlisted := sorted(opted_in.keys() - set(namespaces)):
        yield PolicyStatus("surge", None, f"pods in {', '.join(unlisted)} ask for it, but surge.namespaces lacks that")


def _steered_scale_in(snapshot: Snapshot) -> Iterator[PolicyStatus]:
    if namespaces := snapshot.cluster.steered_namespaces:
        count = sum(pod.deletion_cost != 0 for pod in snapshot.pods if pod.namespace in namespaces)
        yield PolicyStatus("steerScaleIn", None, f"{count} pod(s) in {', '.join(namespaces)} have a deletion cost")


def _rollout(snapshot: Snapshot, plan: Plan) -> Iterator[PolicyStatus]:
    rollout = snapshot.cluster.rollout
    if rollout.min_image_age:
        for pool, node_template in snapshot.node_templates.items():
            resolved = node_template.resolved
            waiting = [
                f"{image} waits until {rfc3339(usable_at)}" for image, usable_at in resolved.young_images.items()
            ]
            if_none = "no image waits" if resolved.read_at else "images' ages are known only in an account"
            yield PolicyStatus("minImageAge", pool, "; ".join(waiting) or if_none)
    if rollout.canary_seconds is not None:
        count = sum(node.code is BlockCode.CANARY and node.is_due_for_removal for node in plan.blocked)
        yield PolicyStatus("canary", None, f"{count} drifted node(s) wait for a canary")
    if rollout.makes_room:
        count = sum(len(pods) for pods in snapshot.unschedulable_daemon_pods.values())
        yield PolicyStatus("makeRoomForDaemonSets", None, f"{count} pod(s) of DaemonSets are pending")


def _zones(snapshot: Snapshot) -> Iterator[PolicyStatus]:
    if snapshot.cluster.zones_to_leave or snapshot.cluster.follows_zonal_shift:
        yield PolicyStatus("zones", None, "; ".join(snapshot.zones_to_leave.values()) or "no zone in use is being left")
