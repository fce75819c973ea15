"""Where each of the Cluster's policies stands, in words, for `joiner plan`, `status` and `explain`."""

from collections import Counter
from collections.abc import Iterator

from joiner.model.clock import rfc3339
from joiner.model.config.pricing import UNBOUNDED
from joiner.model.explanations import PolicyStatus
from joiner.model.k8s.quantities import describe
from joiner.model.plan import BlockCode, Plan
from joiner.model.scenario import Scenario, scenario_of
from joiner.model.snapshot import Snapshot
from joiner.planning.scheduling.spot_split import split_of


def policy_statuses(snapshot: Snapshot, plan: Plan) -> tuple[PolicyStatus, ...]:
    """As things are before the plan is carried out."""
    scenario = scenario_of(snapshot)
    return (
        *_sizes(scenario),
        *_sleep(snapshot),
        *_prices(scenario),
        *_headroom(snapshot, plan),
        *_rollout(snapshot, plan),
    )


def _sizes(scenario: Scenario) -> Iterator[PolicyStatus]:
    snapshot = scenario.snapshot
    for pool, limits in ((None, snapshot.cluster.limits), *snapshot.cluster.pool_limits.items()):
        if limits:
            used = Counter[str]()
            for each in scenario.nodes_in(pool) if pool else scenario.usage_by_claim.values():
                used.update(each.limit_usage)
            shares = (f"{used[name] / max(most, 1):.0%} of {describe(name, most)}" for name, most in limits.items())
            yield PolicyStatus("limits", pool, "; ".join(shares))
    for pool, share in snapshot.cluster.spot_shares.items():
        spot, total = split_of(scenario, pool)
        state = f"{spot / 1000:g} of {total / 1000:g} vCPUs are spot, and up to {share.max_spot(total) / 1000:g} may be"
        yield PolicyStatus("spotShare", pool, state)
    for own in (each for each in snapshot.pools if each.replicas is not None):
        yield PolicyStatus("replicas", own.name, f"{len(scenario.nodes_in(own.name))} of {own.replicas} node(s)")


def _sleep(snapshot: Snapshot) -> Iterator[PolicyStatus]:
    for each in snapshot.cluster.sleeps:
        is_open, change = each.window.is_open(snapshot.now), rfc3339(each.window.next_change(snapshot.now))
        for pool in each.pools or (None,):
            is_paused = is_open and snapshot.state.pauses.holding(pool or "", snapshot.now)
            state = "awake for a pause" if is_paused else f"{'asleep' if is_open else 'awake'} until {change}"
            yield PolicyStatus("sleep", pool, state)


def _prices(scenario: Scenario) -> Iterator[PolicyStatus]:
    for each in scenario.snapshot.cluster.commitments:
        if (left := scenario.coverage.left.get(each.name)) is None:
            state = "has expired"
        elif each.amount == UNBOUNDED:
            state = f"is {each.discount:.0%} off, with no limit"
        else:
            state = f"is {1 - left / each.amount:.0%} used, of {describe(each.unit, each.amount)}"
        yield PolicyStatus("commitments", None, f"{each.name} {state}")
    for overlay in scenario.snapshot.cluster.overlays:
        effects = ["changes prices"] * (overlay.factor is not None)
        effects += [f"adds {describe(*each)}" for each in overlay.capacity.items()]
        where = " and ".join(map(str, overlay.requirements)) or "any type"
        yield PolicyStatus(
            "NodeOverlay", None, f"{overlay.name} {' and '.join(effects) or 'changes nothing'} for {where}"
        )


def _headroom(snapshot: Snapshot, plan: Plan) -> Iterator[PolicyStatus]:
    stuck = plan.unschedulable_placeholders
    for each in snapshot.cluster.buffers:
        if (template := each.template_in(snapshot.pod_templates)) is None:
            state = f"keeps no room, as there is no {' '.join(each.source)} in namespace {each.namespace} to read"
        elif each.window and not each.window.is_open(snapshot.now):
            state = f"keeps no room until {rfc3339(each.window.next_change(snapshot.now))}"
        elif not snapshot.pool_statuses[each.pool].accepts_pods:
            state = "keeps no room while its pool sleeps"
        else:
            short = [own for own in stuck if (own.pod.namespace, own.pod.owner_name) == (each.namespace, each.name)]
            state = f"keeps room for {each.count(template, snapshot.now) - len(short)} pod(s)"
            state += f", and lacks it for {len(short)}: {short[0].reason}" if short else ""
        yield PolicyStatus("headroom", each.pool or None, f"{each.name} {state}")


def _rollout(snapshot: Snapshot, plan: Plan) -> Iterator[PolicyStatus]:
    cluster = snapshot.cluster
    asking = Counter(pod.namespace for pod in snapshot.pods if pod.asks_to_surge)
    if names := cluster.surge.namespaces:
        count = sum(asking[name] for name in names)
        yield PolicyStatus("surge", None, f"{count} pod(s) in {', '.join(names)} have opted in")
    if unlisted := sorted(asking.keys() - set(names)):
        yield PolicyStatus("surge", None, f"pods in {', '.join(unlisted)} ask for it, but surge.namespaces lacks that")
    for name, node_template in snapshot.node_templates.items() if cluster.rollout.min_image_age else ():
        young = (f"{image} waits until {rfc3339(at)}" for image, at in node_template.resolved.young_images.items())
        unknown = "no image waits" if node_template.resolved.read_at else "images' ages are known only in an account"
        yield PolicyStatus("minImageAge", name, "; ".join(young) or unknown)
    if cluster.rollout.canary_seconds is not None:
        count = sum(each.code is BlockCode.CANARY and each.is_due for each in plan.blocked)
        yield PolicyStatus("canary", None, f"{count} drifted node(s) wait for a canary")
    if cluster.rollout.makes_room:
        count = sum(map(len, snapshot.waiting_daemons.values()))
        yield PolicyStatus("makeRoomForDaemonSets", None, f"{count} pod(s) of DaemonSets are pending")
    if cluster.zones_to_leave or cluster.follows_zonal_shift:
        yield PolicyStatus("zones", None, "; ".join(snapshot.zones_to_leave.values()) or "no zone in use is being left")
