"""`joiner sandbox`: keeps a sandbox up until Ctrl-C."""

import contextlib
import shlex
import sys

from joiner.aws.templates import role_of
from joiner.manifests.reader import Manifests
from joiner_cli.narration import Narrator
from joiner_sandbox import environment, live, sandbox


def run(manifests: Manifests, overriding: list[str]) -> None:
    """`overriding` names the variables that the user's shell has to unset."""
    narrator = Narrator(lambda line: print(line, file=sys.stderr, flush=True))
    found = manifests.objects
    if found.pods or found.nodes or found.daemon_sets:
        print(
            "note: only pools, node classes and Cluster are loaded; apply the other objects with kubectl",
            file=sys.stderr,
        )
    with contextlib.suppress(KeyboardInterrupt), live.interruptible():
        narrator.say("sandbox", "starting etcd, kube-apiserver, kube-scheduler, kube-controller-manager and moto")
        with sandbox.running() as box:
            box.install(manifests.config)
            for node_class in manifests.config.classes.values():
                box.account.admit_node_role(role_of(node_class, manifests.config.cluster))
            narrator.follow(box)
            box.tick("consolidate")  # which caches the catalogue
            script = _script(box, overriding)
            (file := box.plane.kubeconfig.with_name("env.sh")).write_text(script)
            print(script, end="", flush=True)
            pools = ", ".join(pool.name for pool in manifests.config.pools) or "none"
            narrator.say("sandbox", f"ready, with illustrative prices. Pools: {pools}. In another shell: source {file}")
            narrator.say("sandbox", f"for a spot warning: kubectl annotate node NAME {live.SPOT_ANNOTATION}=now")
            live.Live(box, narrator.failure).run_until(lambda: False)


def _script(box: sandbox.Sandbox, overriding: list[str]) -> str:
    own = environment.variables(box.server.url, box.region) | {"KUBECONFIG": str(box.plane.kubeconfig)}
    lines = [f"unset {name}" for name in overriding if name not in own]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in own.items()]
    return "\n".join([*lines, f'export PATH={shlex.quote(str(box.plane.binaries))}:"$PATH"', ""])
