"""Child processes that cannot outlive this one, however it ends."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

# Its input closes when this process ends, even by SIGKILL. It then ends the group that it leads.
_REAPER = 'read -r _; trap "" TERM; kill -TERM 0; rm -rf "$1"; kill -KILL 0'
# The children get no proxy, ETCD_* or KUBECONFIG of the caller's. Go's collector runs less often, which saves CPU.
_ENVIRONMENT = {"GOGC": "300"}


class ProcessGroup:
    """The children share a scratch folder, and a process group that the terminal's Ctrl-C does not reach.

    Every child gets `variables` in its environment. `extra_flags`, by a child's name, follow its own and so win.
    """

    def __init__(
        self, variables: Mapping[str, str] | None = None, extra_flags: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self._variables = {**_ENVIRONMENT, **(variables or {})}
        self._extra_flags = extra_flags or {}
        self.folder = Path(tempfile.mkdtemp(prefix="joiner-sandbox-"))
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "joiner-sandbox-reaper", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def spawn(self, name: str, program: Path, flags: Sequence[str]) -> None:
        with (self.folder / f"{name}.log").open("wb") as log:
            self._children[name] = subprocess.Popen(
                [program, *flags, *self._extra_flags.get(name, ())],
                cwd=self.folder,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._reaper.pid,
            )

    def stop(self, name: str) -> None:
        child = self._children.pop(name)
        child.kill()
        child.wait()

    def exited(self) -> list[str]:
        return [name for name, child in self._children.items() if child.poll() is not None]

    def log_tail(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")[-2000:]

    def close(self) -> None:
        for child in self._children.values():
            child.kill()  # the state is thrown away, so a graceful stop gains nothing
        for child in self._children.values():
            child.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(BrokenPipeError):
            self._reaper.communicate()
