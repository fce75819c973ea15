"""Where each of the Cluster's policies stands, in words, for `joiner plan`, `status` and `explain`."""

from collections import Counter
from collections.abc import Iterator

from joiner.model.clock import rfc3339
from joiner.model.config.pricing import UNBOUNDED
from joiner.model.explanations import Standing
from joiner.model.k8s.quantities import describe
from joiner.model.plan import Hold, Plan
from joiner.model.scenario import Scene, scene_of
from joiner.model.snapshot import Snapshot
from joiner.planning.scheduling.spot_split import split_of


def standings(snapshot: Snapshot, plan: Plan) -> tuple[Standing, ...]:
    """As things are before the plan is carried out."""
    scene = scene_of(snapshot)
    return (*_sizes(scene), *_sleep(snapshot), *_prices(scene), *_headroom(snapshot, plan), *_rollout(snapshot, plan))


def _sizes(scene: Scene) -> Iterator[Standing]:
    snapshot = scene.snapshot
    for pool, limits in ((None, snapshot.cluster.limits), *snapshot.cluster.pool_limits.items()):
        if limits:
            used = Counter[str]()
            for each in scene.nodes_in(pool) if pool else scene.holdings.values():
                used.update(each.charge)
            shares = (f"{used[name] / max(most, 1):.0%} of {describe(name, most)}" for name, most in limits.items())
            yield Standing("limits", pool, "; ".join(shares))
    for pool, mix in snapshot.cluster.mixes.items():
        spot, total = split_of(scene, pool)
        state = f"{spot / 1000:g} of {total / 1000:g} vCPUs are spot, and up to {mix.most_spot(total) / 1000:g} may be"
        yield Standing("spotShare", pool, state)
    for own in (each for each in snapshot.pools if each.replicas is not None):
        yield Standing("replicas", own.name, f"{len(scene.nodes_in(own.name))} of {own.replicas} node(s)")


def _sleep(snapshot: Snapshot) -> Iterator[Standing]:
    for each in snapshot.cluster.sleeps:
        is_open, change = each.window.is_open(snapshot.now), rfc3339(each.window.next_change(snapshot.now))
        for pool in each.pools or (None,):
            is_paused = is_open and snapshot.state.brake.holding(pool or "", snapshot.now)
            state = "awake for a pause" if is_paused else f"{'asleep' if is_open else 'awake'} until {change}"
            yield Standing("sleep", pool, state)


def _prices(scene: Scene) -> Iterator[Standing]:
    for each in scene.snapshot.cluster.commitments:
        if (left := scene.coverage.left.get(each.name)) is None:
            state = "has expired"
        elif each.amount == UNBOUNDED:
            state = f"is {each.discount:.0%} off, with no limit"
        else:
            state = f"is {1 - left / each.amount:.0%} used, of {describe(each.unit, each.amount)}"
        yield Standing("commitments", None, f"{each.name} {state}")
    for overlay in scene.snapshot.cluster.overlays:
        effects = ["changes prices"] * (overlay.factor is not None)
        effects += [f"adds {describe(*each)}" for each in overlay.capacity.items()]
        where = " and ".join(map(str, overlay.requirements)) or "any type"
        yield Standing("NodeOverlay", None, f"{overlay.name} {' and '.join(effects) or 'changes nothing'} for {where}")


def _headroom(snapshot: Snapshot, plan: Plan) -> Iterator[Standing]:
    stuck = [each for each in plan.unschedulable if each.pod.is_placeholder]
    for each in snapshot.cluster.buffers:
        if (template := each.template_in(snapshot.templates)) is None:
            state = f"keeps no room, as there is no {' '.join(each.source)} in namespace {each.namespace} to read"
        elif each.window and not each.window.is_open(snapshot.now):
            state = f"keeps no room until {rfc3339(each.window.next_change(snapshot.now))}"
        elif each.pool in snapshot.asleep:
            state = "keeps no room while its pool sleeps"
        else:
            short = [own for own in stuck if (own.pod.namespace, own.pod.owner_name) == (each.namespace, each.name)]
            state = f"keeps room for {each.count(template, snapshot.now) - len(short)} pod(s)"
            state += f", and lacks it for {len(short)}: {short[0].reason}" if short else ""
        yield Standing("headroom", each.pool or None, f"{each.name} {state}")


def _rollout(snapshot: Snapshot, plan: Plan) -> Iterator[Standing]:
    cluster = snapshot.cluster
    asking = Counter(pod.namespace for pod in snapshot.pods if pod.asks_to_surge)
    if names := cluster.surge.namespaces:
        count = sum(asking[name] for name in names)
        yield Standing("surge", None, f"{count} pod(s) in {', '.join(names)} have opted in")
    if unlisted := sorted(asking.keys() - set(names)):
        yield Standing("surge", None, f"pods in {', '.join(unlisted)} ask for it, but surge.namespaces lacks that")
    for name, blueprint in snapshot.blueprints.items() if cluster.rollout.min_image_age else ():
        young = (f"{image} waits until {rfc3339(at)}" for image, at in blueprint.resolved.young_images.items())
        unknown = "no image waits" if blueprint.resolved.read_at else "images' ages are known only in an account"
        yield Standing("minImageAge", name, "; ".join(young) or unknown)
    if cluster.rollout.canary_seconds is not None:
        count = sum(each.code is Hold.CANARY and each.is_due for each in plan.keep)
        yield Standing("canary", None, f"{count} drifted node(s) wait for a canary")
    if cluster.rollout.makes_room:
        count = sum(map(len, snapshot.waiting_daemons.values()))
        yield Standing("makeRoomForDaemonSets", None, f"{count} pod(s) of DaemonSets are pending")
    if cluster.left_zones or cluster.follows_zonal_shift:
        yield Standing("zones", None, "; ".join(snapshot.left_zones.values()) or "no zone in use is being left")
