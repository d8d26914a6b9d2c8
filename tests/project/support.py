import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def run(*command, status=0, cwd=None, timeout=280, **variables):
    """Runs a command with some more environment variables, and checks its exit status."""
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == status, f"{result.stdout[-20000:]}\n{result.stderr[-20000:]}"
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def build_outside(package, folder, **variables):
    """Builds a package of tests/project/outside against the installed rtcore, and gives where it went."""
    source, site = folder / "source", folder / "site"
    shutil.copytree(CHECKOUT / "tests/project/outside" / package, source)
    offline = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
    python("-m", "pip", "install", *offline, "--target", site, source, cwd=folder, **variables)
    return site
