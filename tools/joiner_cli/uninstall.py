"""`joiner uninstall`: gets a cluster ready for `cdk destroy`.

The command only sets a pause and waits. The functions do the work, so the user needs no access to the API server.
"""

from collections.abc import Callable

from joiner.model.plan import BlockCode
from joiner.model.records.pauses import DRAIN_ALL, UNINSTALL
from joiner.state import bucket
from joiner_cli import pause
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.explain import node_reports

_POLL_SECONDS = 5
_RELEASE_TIMEOUT_SECONDS = 180


def uninstall(joiner: Deployed, drain: bool, say: Callable[[str], None]) -> int:
    """Stops Joiner, after removing all its nodes if `drain` is set. Returns how many nodes are left running."""
    if drain and joiner.settings.shadow and joiner.table.read().all_claims:
        raise CommandError("in shadow mode Joiner removes nothing; deploy with mode: active first")
    if not drain and not joiner.settings.shadow and (standby_claims := joiner.table.read().standby_claims):
        raise CommandError(
            f"{len(standby_claims)} standby node(s) would be left behind; deploy without standby, "
            "and wait until joiner status shows none"
        )
    if drain:
        _drain_all(joiner, say)
    pause.replace_pauses(joiner, UNINSTALL, say)
    started = joiner.clock.now()
    while not _has_released_nodes(joiner):
        if joiner.clock.now() > started + _RELEASE_TIMEOUT_SECONDS:
            raise CommandError("Joiner is stopped, but has not taken its marks off the nodes; run joiner doctor")
        joiner.clock.sleep(1)
    return len(joiner.table.read().claims)


def _has_released_nodes(joiner: Deployed) -> bool:
    """Whether consolidate has reported that Joiner's taints and finalizers are off the nodes."""
    explanations = bucket.read_explanations(joiner.aws, joiner.settings.bucket)
    return explanations is not None and explanations.released


def _drain_all(joiner: Deployed, say: Callable[[str], None]) -> None:
    """Has the functions remove every node, and prints their progress until no NodeClaim is left."""
    pause.replace_pauses(joiner, DRAIN_ALL, say)
    say("Nothing more is launched, and every node is drained. Ctrl-C only stops waiting; joiner resume undoes it.")
    printed = set[str]()
    started = joiner.clock.now()
    while (state := joiner.table.read()).all_claims:
        if DRAIN_ALL not in state.pauses.scopes:
            raise CommandError("joiner resume has called the uninstall off")
        explanations = bucket.read_explanations(joiner.aws, joiner.settings.bucket)
        # Why a node stays is of interest only if a pass has said so since the drain began.
        is_current = explanations is not None and explanations.at > started
        lines = [f"{len(state.all_claims)} node(s) left"]
        for report in node_reports(joiner, state, explanations):
            is_queued = report["code"] in (BlockCode.BUDGET, BlockCode.NOT_TRIED)
            if not is_queued and (report["verdict"] == "remove" or is_current):
                lines.append(f"{report['node']}: {report['reason']}")
        for line in lines:
            if line not in printed:
                say(line)
                printed.add(line)
        joiner.clock.sleep(_POLL_SECONDS)
        pause.wake(joiner, say)
