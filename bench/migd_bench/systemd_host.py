"""A disposable host with real systemd, the binaries to measure and the simulated driver."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from .rig import BIN, PROJECT, run

SIMCTL = "/opt/nvml-sim/usr/bin/simctl"
HOST = f"gpu-bench-{os.getpid()}"


def testhost(verb: str, *arguments: str, system: str = "") -> str:
    sudo = [] if os.geteuid() == 0 else ["sudo", "--preserve-env=TESTHOST_DIR,TESTHOST_ROOT"]
    return run(*sudo, "env", f"TESTHOST_SYSTEM={system}", PROJECT / "tests/testhost.sh", verb, HOST, *arguments)


def inside(line: str) -> str:
    return testhost("exec", "sh", "-ec", line)


def daemon_mib(field: str) -> float:
    """A figure of the daemon's /proc/PID/status."""
    return int(inside(f"grep {field} /proc/$(systemctl show --value -p MainPID migd)/status").split()[1]) / 1024


@contextlib.contextmanager
def booted(driver_root: Path, gpus: str, files: Mapping[str, str | Path], system: str = "") -> Iterator[None]:
    """Runs migd on `gpus`. `files` maps paths under the host's root to their text, or to a file to copy."""
    with tempfile.TemporaryDirectory() as folder:
        run("make", "install", f"DESTDIR={folder}", f"BIN={BIN}")
        shutil.copytree(driver_root, Path(folder, "opt/nvml-sim"))
        for path, content in {**files, "etc/migd/config.d/bench.toml": 'driver-root = "/opt/nvml-sim"\n'}.items():
            if isinstance(content, Path):
                shutil.copy(content, Path(folder, path))
            else:
                Path(folder, path).write_text(content)
        try:
            testhost("build-root", system=system)
            testhost("boot", f"--bind-ro={folder}:/mnt", system=system)
            testhost("wait-boot")
            inside(f"cp -dR /mnt/* / && {SIMCTL} init {gpus}")
            inside("systemctl daemon-reload && systemctl reload dbus && systemctl start mig-ready")
            yield
        finally:
            testhost("destroy")
