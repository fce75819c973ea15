"""`joiner sandbox`: keeps a sandbox up until Ctrl-C."""

import contextlib
import shlex
import time
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from joiner.aws.templates import role_of
from joiner.manifests.reader import Manifests
from joiner.model.config.cluster import Config
from joiner_cli import inputs
from joiner_cli.narration import Narrator
from joiner_cli.output import say
from joiner_sandbox import environment, live, sandbox


class _Files:
    """The files that a sandbox was started with. Saving one of them stands in for `cdk deploy`."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        self._seen = self._modification_times()
        self._next_look = 0.0

    def deploy_if_changed(self, box: sandbox.Sandbox, narrator: Narrator) -> None:
        if "-" in self._paths or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + 1
        seen, self._seen = self._seen, self._modification_times()
        if seen == self._seen:
            return
        try:
            config = inputs.read(self._paths, cluster_name="sandbox").manifests.config
        except inputs.InvalidInputExit:
            narrator.say("sandbox", "the changed files are not valid, and are not deployed")
            return
        if (config.cluster.name, config.cluster.region) != (box.config.cluster.name, box.config.cluster.region):
            narrator.say("sandbox", "the changed files are for another cluster or region; start a new sandbox")
            return
        box.deploy(_kept_local(config))
        _authorize_node_roles(box)
        narrator.say("sandbox", "deployed the changed files")

    def _modification_times(self) -> dict[Path, float]:
        times = {}
        for path in map(Path, self._paths):
            for file in (path, *path.rglob("*")):
                with contextlib.suppress(OSError):  # an editor is replacing it
                    if file.is_file() and not file.name.startswith("."):
                        times[file] = file.stat().st_mtime
        return times


def run(paths: list[str], manifests: Manifests, user_variables: list[str]) -> None:
    """Runs a sandbox with the pools that were read from `paths`, and prints a script that points a shell at it.

    `user_variables` names the AWS variables in the user's environment, which the script has to unset or replace.
    """
    narrator = Narrator(say)
    files = _Files(paths)
    objects = manifests.objects
    if objects.pods or objects.nodes or objects.daemon_sets:
        say("note: only pools, node classes and Cluster are loaded; apply the other objects with kubectl")
    with contextlib.suppress(KeyboardInterrupt), live.interruptible():
        narrator.say("sandbox", "starting etcd, kube-apiserver, kube-scheduler, kube-controller-manager and moto")
        with sandbox.running() as box:
            box.install(_kept_local(manifests.config))
            _authorize_node_roles(box)
            narrator.follow(box)
            box.tick("consolidate")  # this pass caches the catalogue
            script = _shell_script(box, user_variables)
            file = box.plane.kubeconfig.with_name("env.sh")
            file.write_text(script)
            print(script, end="", flush=True)
            pools = ", ".join(pool.name for pool in manifests.config.pools) or "none"
            narrator.say("sandbox", f"ready, with illustrative prices. Pools: {pools}. In another shell: source {file}")
            narrator.say("sandbox", f"for a spot warning: kubectl annotate node NAME {live.SPOT_ANNOTATION}=now")
            live.Live(box, narrator.say_failure).run_until(lambda: files.deploy_if_changed(box, narrator))


def _kept_local(config: Config) -> Config:
    """Returns the configuration without an OTLP receiver elsewhere, where made-up metrics would mix with real ones."""
    deployment = config.cluster.deployment
    if deployment.otlp is None or urlsplit(deployment.otlp.endpoint).hostname in ("localhost", "127.0.0.1", "::1"):
        return config
    say("note: the sandbox pushes metrics only to a receiver on localhost, so spec.otlp is left out")
    return replace(config, cluster=replace(config.cluster, deployment=replace(deployment, otlp=None)))


def _authorize_node_roles(box: sandbox.Sandbox) -> None:
    for node_class in box.config.classes.values():
        box.account.authorize_node_role(role_of(node_class, box.config.cluster))


def _shell_script(box: sandbox.Sandbox, user_variables: list[str]) -> str:
    """Returns the shell commands that point kubectl, the AWS CLI and `joiner` at the sandbox."""
    variables = environment.variables(box.server.url, box.region) | {"KUBECONFIG": str(box.plane.kubeconfig)}
    lines = [f"unset {name}" for name in user_variables if name not in variables]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join([*lines, f'export PATH={shlex.quote(str(box.plane.binaries))}:"$PATH"', ""])
