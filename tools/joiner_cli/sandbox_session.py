"""`joiner sandbox`: keeps a sandbox up until Ctrl-C."""

import contextlib
import shlex

from joiner.aws.templates import role_of
from joiner.manifests.reader import Manifests
from joiner_cli.narration import Narrator
from joiner_cli.output import say
from joiner_sandbox import environment, live, sandbox


def run(manifests: Manifests, user_variables: list[str]) -> None:
    """Runs a sandbox with these pools, and prints a script that points a shell at it.

    `user_variables` names the AWS variables in the user's environment, which the script has to unset or replace.
    """
    narrator = Narrator(say)
    objects = manifests.objects
    if objects.pods or objects.nodes or objects.daemon_sets:
        say("note: only pools, node classes and Cluster are loaded; apply the other objects with kubectl")
    with contextlib.suppress(KeyboardInterrupt), live.interruptible():
        narrator.say("sandbox", "starting etcd, kube-apiserver, kube-scheduler, kube-controller-manager and moto")
        with sandbox.running() as box:
            box.install(manifests.config)
            for node_class in manifests.config.classes.values():
                box.account.authorize_node_role(role_of(node_class, manifests.config.cluster))
            narrator.follow(box)
            box.tick("consolidate")  # this pass caches the catalogue
            script = _shell_script(box, user_variables)
            file = box.plane.kubeconfig.with_name("env.sh")
            file.write_text(script)
            print(script, end="", flush=True)
            pools = ", ".join(pool.name for pool in manifests.config.pools) or "none"
            narrator.say("sandbox", f"ready, with illustrative prices. Pools: {pools}. In another shell: source {file}")
            narrator.say("sandbox", f"for a spot warning: kubectl annotate node NAME {live.SPOT_ANNOTATION}=now")
            live.Live(box, narrator.say_failure).run_until(lambda: False)


def _shell_script(box: sandbox.Sandbox, user_variables: list[str]) -> str:
    """Returns the shell commands that point kubectl, the AWS CLI and `joiner` at the sandbox."""
    variables = environment.variables(box.server.url, box.region) | {"KUBECONFIG": str(box.plane.kubeconfig)}
    lines = [f"unset {name}" for name in user_variables if name not in variables]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join([*lines, f'export PATH={shlex.quote(str(box.plane.binaries))}:"$PATH"', ""])
