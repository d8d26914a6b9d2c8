"""Where and when a run took place, and of which code."""

import datetime
import os
from typing import Any

import rtcore as rt
from rtcore._native._base import reraise_interrupt, suppress
from rtcore.bench._results import describe_device, describe_versions


def describe_run(device: rt.Device) -> dict[str, Any]:
    return {
        "device": describe_device(device),
        "versions": describe_versions(),
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "host": os.uname().nodename,
    }


def git_commit(folder: str) -> str:
    """The commit checked out there, with "-dirty" if a tracked file has changed. Empty outside git."""
    command = ["git", "-C", folder, "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    # A subprocess.Popen has a Python finalizer, in which a signal handler's exception would be lost.
    reading, writing = os.pipe()
    with open(reading, "rb") as output:
        try:
            actions = [
                (os.POSIX_SPAWN_DUP2, writing, 1),
                (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
            ]
            child = os.posix_spawnp("git", command, os.environb, file_actions=actions)
        except OSError as error:
            reraise_interrupt(error)
            return ""
        finally:
            os.close(writing)
        lines = output.read().decode(errors="replace").splitlines()
    with suppress(ChildProcessError):  # a program that ignores SIGCHLD has no children to wait for
        os.waitpid(child, 0)
    commit = lines[0].removeprefix("# branch.oid ") if lines else ""
    if not commit.isalnum():
        return ""
    return commit if all(line.startswith("#") for line in lines) else f"{commit}-dirty"
