"""Which nodes leave, and why each of the others stays. Empty ones go first, then those to replace, then savings."""

from collections import Counter
from collections.abc import Collection, Iterator

from joiner.model.k8s import labels
from joiner.model.plan import BlockCode, BlockedNode, Command, Plan, Removal, UnschedulableCode
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario
from joiner.planning.disruption import rescheduling
from joiner.planning.disruption.blockers import Blockers, Why
from joiner.planning.disruption.budgets import Budgets
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.disruption.causes import cause_of
from joiner.planning.disruption.methods import spot_share
from joiner.planning.disruption.methods.canaries import Canaries
from joiner.planning.disruption.methods.consolidation import Search
from joiner.planning.disruption.methods.daemon_set_room import make_room
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.validation.launches import validate_launches

_REPLACEMENT_TRIALS = 8
_NOTHING_ON_SALE = (UnschedulableCode.NO_CAPACITY, UnschedulableCode.NODE_CLASS_NOT_READY, UnschedulableCode.ASLEEP)
_IN_USE = (BlockCode.NOT_EMPTY, BlockCode.NO_SAVING)
_NOT_REACHED = BlockCode.NOT_TRIED, "the search has not reached it yet"


def select(what_if: WhatIf, shortlist: Collection[str] | None) -> tuple[list[Command], list[BlockedNode]]:
    choice = _Choice(what_if, shortlist)
    if reusable := choice.bought_again():
        thrifty = _Choice(what_if, shortlist, spared=reusable)
        choice = (
            thrifty
            if reusable <= {each.node for command in thrifty.commands for each in command.plan.place}
            else choice
        )
    return choice.commands, [
        BlockedNode(each.node.name, *_for_headroom(each, choice.why[each]), each in choice.causes)
        for each in sorted(choice.staying, key=_name)
    ]


def _for_headroom(each: Candidate, why: Why) -> Why:
    if why[0] in _IN_USE and each.workload_pods and not each.real_pods:
        return BlockCode.HEADROOM, f"it runs no pod, and keeps room for {each.workload_pods[0].owner_name}"
    return why


class _Choice:
    def __init__(self, what_if: WhatIf, shortlist: Collection[str] | None, spared: Collection[str] = ()) -> None:
        snapshot = what_if.snapshot
        self._what_if, self._blockers, self._budgets = what_if, Blockers(snapshot), Budgets(snapshot)
        self._blockers.nominated.update(each.node for each in what_if.done.place)
        found = candidates_of(snapshot)
        self.staying = dict.fromkeys(sorted(found, key=lambda each: (-each.cost, each.claim.id)))
        self.why: dict[Candidate, Why] = {each: why for each in found if (why := self._blockers.any_removal(each))}
        self._out_of_reach = set(self.why)
        self.causes = {each: cause for each in self._open() if (cause := cause_of(each))}
        self.causes |= self._surplus()
        self._canaries = Canaries(snapshot, found, self.causes)
        self.commands: list[Command] = []
        self._emptied = self._remove_empty(spared)
        self._replace()
        self._settle_aside({each: why for each, why in self._canaries.on_trial.items() if each in self._open()})
        self._make_room()
        self._restore_spot_shares()
        self._consolidate(shortlist)

    def bought_again(self) -> set[str]:
        """The empty nodes that leave while the like of them is launched."""
        spare = {each.node.name: each.claim for each in self._emptied if each not in self.causes}
        names = set()
        for new in (node for command in self.commands for node in command.plan.launch):
            wanted = {(new.pool, each.instance_type, each.zone, each.capacity_type) for each in new.offerings}
            for name, claim in spare.items():
                own = claim.offering
                if own and name not in names and (claim.pool, own.instance_type, own.zone, own.capacity_type) in wanted:
                    names.add(name)
                    break
        return names

    def _surplus(self) -> dict[Candidate, Removal]:
        """Of each static pool: the nodes that are free to go, then those due to go anyway, then the least used."""
        snapshot, found = self._what_if.snapshot, dict[Candidate, Removal]()
        for pool in snapshot.pools:
            status = snapshot.pool_statuses[pool.name]
            if status.target_nodes is None or not status.accepts_pods:
                continue
            own = (c for c in snapshot.state.claims if c.pool == pool.name and c.instance_id not in snapshot.leaving)
            over = sum(claim.phase is NodeClaimPhase.READY for claim in own) - status.target_nodes
            detail = f"pool {pool.name} has more than its {status.target_nodes} node(s)"
            removals = {
                each: Removal(each.node.name, each.claim.id, Reason.SCALED_IN, detail)
                for each in self._open()
                if each.claim.pool == pool.name and over > 0
            }
            is_held = {each: bool(self._blockers.replacement(each, cause)) for each, cause in removals.items()}
            ranked = sorted(removals, key=lambda each: (is_held[each], each not in self.causes, each.disruption_cost))
            found |= {each: removals[each] for each in ranked[:over]}
        return found

    def _remove_empty(self, spared: Collection[str]) -> list[Candidate]:
        group = []
        for each in (each for each in self._open() if each.pool and not each.workload_pods):
            if each in self.causes and (each.is_static or not self.causes[each].reason.rules.respects_budgets):
                continue
            if each.node.name in spared:
                self.why[each] = BlockCode.NOMINATED, "pods are expected on it"
            elif why := self._blockers.emptiness(each) or self._over_budget(each, Reason.EMPTY):
                self.why[each] = why
            else:
                self._budgets.spend(each.claim.pool)
                group.append(each)
        if group:
            removals = tuple(Removal(each.node.name, each.claim.id, Reason.EMPTY, "it is empty") for each in group)
            self._take(group, self._what_if.scene_without(group), Command(removals))
        return group

    def _replace(self) -> None:
        """All that the budgets allow are planned together, which packs them better than one by one."""
        queue = []
        for each in (each for each in self._open() if each in self.causes):
            if why := self._blockers.replacement(each, self.causes[each]) or self._canaries.hold(each):
                self._keep_despite_cause(each, why)
            else:
                queue.append(each)
        queue.sort(key=lambda each: (bool(each.workload_pods), each.claim.created_at, each.claim.id))
        for _ in range(_REPLACEMENT_TRIALS):
            if not (group := self._within_budgets(self._canaries.thinned(queue))):
                break
            scenario, plan = self._trial_on_current_nodes(group)
            homeless = {s.pod.node: f"{s.pod.key} has nowhere to go: {s.reason}" for s in reversed(plan.unschedulable)}
            homeless = homeless or self._tied_to_their_zone(group, scenario, plan)
            refused = [each for each in group if each.node.name in homeless and not self._goes_anyway(each)]
            for each in refused:
                self._keep_despite_cause(each, (BlockCode.NO_ROOM, homeless[each.node.name]))
                queue.remove(each)
            if not refused:
                for each in group:
                    self._budgets.spend(each.claim.pool)
                self._take(
                    group,
                    scenario,
                    Command(tuple(self.causes[each] for each in group), validate_launches(scenario, plan)),
                )
                break
        for each in (each for each in queue if each in self.staying):
            why = self._over_budget(each, self.causes[each].reason) or (
                BlockCode.NOT_TRIED,
                "other nodes were tried first",
            )
            is_second = self._canaries.is_unproved(each) and any(r.reason.rules.needs_canary for r in self._removals())
            self._keep_despite_cause(
                each, (BlockCode.CANARY, "one node goes first, for a canary") if is_second else why
            )

    def _tied_to_their_zone(self, group: list[Candidate], scenario: Scenario, plan: Plan) -> dict[str, str]:
        """The scheduler counts a zone until its last Node has gone, so a hard spread can refuse every other."""
        leaving = {each.node.name for each in group if self.causes[each].reason.rules.empties_zone}
        spread = [
            pod
            for pod in scenario.pods_to_schedule
            if pod.node in leaving and any(each.required and each.key != labels.HOSTNAME for each in pod.shape.spreads)
        ]
        refused = rescheduling.left_pending(scenario, plan, self._what_if.hosts_of(group)) if spread else ()
        advice = "would keep it pending; give that nodeTaintsPolicy: Honor, or a larger maxSkew"
        return {pod.node: f"the spread of {pod.key} {advice}" for pod in refused if pod in spread}

    def _make_room(self) -> None:
        why, found = make_room(self._what_if, self._blockers, self._budgets, self._free_of_cause())
        if found:
            self._take([], *found)
        self._settle_aside({each: own for each, own in why.items() if own[0] is BlockCode.MAKING_ROOM})
        self.why |= why

    def _restore_spot_shares(self) -> None:
        for pool in self._what_if.snapshot.cluster.spot_shares:
            own = (each for each in self._free_of_cause() if each.claim.pool == pool and each.node.ready)
            free = [
                each
                for each in own
                if (each.workload_pods or each.is_static) and not self._blockers.change_of_market(each)
            ]
            if free and (found := spot_share.restore(self._what_if, self._budgets, pool, free)):
                for _ in found[0]:
                    self._budgets.spend(pool)
                self._take(*found)

    def _consolidate(self, shortlist: Collection[str] | None) -> None:
        queue = []
        for each in (each for each in self._open() if each.workload_pods):
            if shortlist and each.node.name not in shortlist:  # the search that made it knows why
                self.why.setdefault(each, self._blockers.timer(each) or _NOT_REACHED)
            elif why := self._blockers.consolidation(each) or self._over_budget(each, Reason.UNDERUTILIZED):
                self.why.setdefault(each, why)
            elif each not in self.why or self.why[each][0] is BlockCode.BUDGET:
                queue.append(each)
        unsettled = {each.node.name for each, (code, _) in self.why.items() if code is BlockCode.CONSOLIDATE_AFTER}
        search = Search(self._what_if, self._budgets, unsettled)
        if shortlist is None:
            search.explore(queue)
        else:
            search.confirm([each for each in queue if each.node.name in shortlist])
        if best := search.best:
            self._take(
                best.group,
                best.scenario,
                Command(best.removals(), validate_launches(best.scenario, best.plan), best.saving),
            )
        for each in (each for each in queue if each in self.staying):
            is_receiving = each.node.name in self._blockers.nominated
            why = self._blockers.consolidation(each) if is_receiving else search.why.get(each)
            self.why.setdefault(each, why or _NOT_REACHED)

    def _trial_on_current_nodes(self, group: list[Candidate]) -> tuple[Scenario, Plan]:
        """A pod put on another outdated node would have to move again, and would prove nothing about a new image."""
        scenario, plan = self._what_if.without(group, closed=set(map(_name, self.causes)))
        if any(stuck.code not in _NOTHING_ON_SALE for stuck in plan.unschedulable):
            anywhere = self._what_if.without(group)
            return min((scenario, plan), anywhere, key=lambda each: len(each[1].unschedulable))
        return scenario, plan

    def _within_budgets(self, queue: list[Candidate]) -> list[Candidate]:
        """Returns the nodes that no budget limits, and then the first of the others that their pools' budgets allow."""
        group = [c for c in queue if self.causes[c].forceful or not self.causes[c].reason.rules.respects_budgets]
        exempt, chosen = set(group), Counter(candidate.claim.pool for candidate in group)
        for candidate in queue:
            pool = candidate.claim.pool
            if candidate not in exempt and chosen[pool] < self._budgets.left(pool, self.causes[candidate].reason):
                chosen[pool] += 1
                group.append(candidate)
        return group

    def _goes_anyway(self, each: Candidate) -> bool:
        return self.causes[each].forceful or self.causes[each].reason.rules.ignores_unschedulable

    def _keep_despite_cause(self, each: Candidate, why: Why) -> None:
        self.why[each] = why[0], f"{self.causes[each].detail}, but {why[1]}"

    def _over_budget(self, each: Candidate, reason: Reason) -> Why | None:
        if self._budgets.left(each.claim.pool, reason) < 1:
            return BlockCode.BUDGET, self._budgets.shortfall(each.claim.pool, reason)
        return None

    def _take(self, group: list[Candidate], scenario: Scenario, command: Command) -> None:
        self.commands.append(command)
        self._what_if = self._what_if.after(scenario, command.plan)
        self._blockers.nominated.update(each.node for each in command.plan.place)
        for each in group:
            del self.staying[each]

    def _settle_aside(self, reasons: dict[Candidate, Why]) -> None:
        """They stay for these reasons, and no later step considers them."""
        self.why |= reasons
        self._out_of_reach.update(reasons)

    def _removals(self) -> Iterator[Removal]:
        return (removal for command in self.commands for removal in command.remove)

    def _free_of_cause(self) -> list[Candidate]:
        return [each for each in self._open() if each not in self.causes]

    def _open(self) -> list[Candidate]:
        return [each for each in self.staying if each not in self._out_of_reach]


def _name(each: Candidate) -> str:
    return each.node.name
