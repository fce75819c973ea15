"""`joiner uninstall`: gets a cluster ready for `cdk destroy`. The functions do the work, so any endpoint will do."""

from collections.abc import Callable

from joiner.model.records.pauses import DRAIN_ALL, UNINSTALL
from joiner.state import bucket
from joiner_cli import pause
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.explain import node_reports

_POLL_SECONDS = 5
_RELEASE_SECONDS = 180


def uninstall(joiner: Deployed, drain: bool, say: Callable[[str], None]) -> int:
    """Returns how many nodes are left running."""
    if drain and joiner.settings.shadow and joiner.table.read().claims:
        raise CommandError("in shadow mode Joiner removes nothing; deploy with mode: active first")
    if drain:
        _drain_all(joiner, say)
    pause.replace_pauses(joiner, UNINSTALL, say)
    began = joiner.clock.now()
    while not ((last := bucket.read_explanations(joiner.aws, joiner.settings.bucket)) and last.released):
        if joiner.clock.now() > began + _RELEASE_SECONDS:
            raise CommandError("Joiner is stopped, but has not taken its marks off the nodes; run joiner doctor")
        joiner.clock.sleep(1)
    return len(joiner.table.read().claims)


def _drain_all(joiner: Deployed, say: Callable[[str], None]) -> None:
    pause.replace_pauses(joiner, DRAIN_ALL, say)
    say("Nothing more is launched, and every node is drained. Ctrl-C only stops waiting; joiner resume undoes it.")
    said, began = set[str](), joiner.clock.now()
    while (state := joiner.table.read()).claims:
        if DRAIN_ALL not in state.pauses.scopes:
            raise CommandError("joiner resume has called the uninstall off")
        verdicts = bucket.read_explanations(joiner.aws, joiner.settings.bucket)
        is_current = verdicts is not None and verdicts.at > began
        lines = [f"{len(state.claims)} node(s) left"]
        lines += [
            f"{r['node']}: {r['reason']}"
            for r in node_reports(joiner, state, verdicts)
            if r["code"] not in ("Budget", "NotTried") and (r["verdict"] == "remove" or is_current)
        ]
        for line in (line for line in lines if line not in said):
            say(line)
            said.add(line)
        joiner.clock.sleep(_POLL_SECONDS)
        pause.wake(joiner, say)
