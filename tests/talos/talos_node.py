"""Runs the extension's service the way Talos does, on a node that is a set of namespaces around a folder."""

import json
import os
import shlex
import shutil
import signal
import stat
import subprocess
import time
import uuid
from pathlib import Path

import yaml

from talos_machined import Machined

BOOT_ID = "/proc/sys/kernel/random/boot_id"
SIM_STATE = "/dev/nvml-sim/state.json"


def until(condition, explain=lambda: "", timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out\n{explain()}"
        time.sleep(0.02)
    return value


def children(pid):
    return [int(child) for child in subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()]


class Node:
    def __init__(self, folder, extension, binaries, sim):
        self.root, self.binaries, self.sim = folder, binaries, sim
        self.spec = yaml.safe_load((extension / "rootfs/usr/local/etc/containers/migd.yaml").read_text())
        self.container_root = extension / "rootfs/usr/local/lib/containers" / self.spec["name"]
        self.files = {}
        self.kernel_files = []
        self.supervisor = self.service = None
        for path in ("dev/nvml-sim", "usr/local/bin", "usr/local/lib", "system/run/machined", "var", "scratch"):
            (folder / path).mkdir(parents=True)
        for name, minor in (("null", 3), ("zero", 5), ("urandom", 9)):
            os.mknod(folder / "dev" / name, stat.S_IFCHR | 0o666, os.makedev(1, minor))
        self.power_on()

    def add_gpus(self, spec, library_folder="usr/local/lib"):
        folder = self.root / library_folder
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.sim / "usr/lib/libnvidia-ml.so.1", folder)
        shutil.copy(self.sim / "usr/bin/nvidia-smi", self.root / "usr/local/bin")
        # The toolkit's own glibc lies beside the driver, and does not suit the container's loader.
        (folder / "libc.so.6").write_text("another glibc")
        self.simctl(f"init {spec}")

    def add_capabilities(self):
        """Shows the service the kernel module's table of minors."""
        shutil.copy(self.sim / "usr/bin/simctl", self.root / "usr/local/bin")
        subprocess.run(
            self.enter("env", f"MIGD_SIM_STATE={self.root}{SIM_STATE}", self.root / "usr/local/bin/simctl", "caps"),
            check=True,
        )
        self.kernel_files = ["proc/driver", "proc/devices"]

    def power_on(self):
        shutil.rmtree(self.root / "run", ignore_errors=True)
        (self.root / "run").mkdir()
        boot_id = self.root / "run/boot_id"
        boot_id.write_text(f"{uuid.uuid4()}\n")
        script = f"mount --bind {boot_id} {BOOT_ID} && echo up && exec cat"
        unshare = "unshare --mount --net --cgroup --pid --fork --kill-child --mount-proc sh -c".split()
        self.supervisor = subprocess.Popen([*unshare, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.supervisor.stdout.readline() == b"up\n"
        (self.init,) = children(self.supervisor.pid)
        self.machined = Machined(self.root / "system/run/machined/machine.sock")

    def power_off(self):
        self.supervisor.communicate(timeout=30)
        if self.service:
            self.service.wait(30)
        self.service = None
        self.machined.stop()

    def reboot(self):
        self.power_off()
        self.power_on()
        self.start()

    def enter(self, *command):
        return ["nsenter", "--target", str(self.init), "--mount", "--net", "--pid", "--cgroup", *map(str, command)]

    def simctl_command(self, words):
        return self.enter("env", f"MIGD_SIM_STATE={self.root}{SIM_STATE}", self.sim / "usr/bin/simctl", *words.split())

    def simctl(self, words):
        return subprocess.run(self.simctl_command(words), check=True, stdout=subprocess.PIPE, timeout=60).stdout

    def machine(self):
        return json.loads(self.simctl("show"))

    def profiles(self):
        return [sorted(instance["profile"] for instance in gpu["instances"]) for gpu in self.machine()["gpus"]]

    def migctl_command(self, *words):
        """As a pod would, with /run/migd mounted from the node."""
        return [self.binaries / "migctl", "--address", f"unix:path={self.root}/run/migd/migd.sock", *words]

    def migctl(self, *words):
        return subprocess.run(self.migctl_command(*words), capture_output=True, text=True, timeout=60)

    def mounts(self):
        for mount in self.spec["container"]["mounts"]:
            source = Path("/proc") if mount["source"] == "/proc" else self.root / mount["source"][1:]
            if not source.exists():
                assert mount["source"].startswith(("/run/", "/var/")), f"Talos cannot create {mount['source']}"
                source.mkdir(0o700, parents=True)
            yield source, mount["destination"], mount["options"]
        for path, text in self.files.items():
            source = self.root / "system" / path[1:].replace("/", "-")
            source.write_text(text)
            yield source, path, ["bind", "ro"]

    def start(self):
        container, scratch = self.spec["container"], self.root / "scratch"
        # Talos, too, lays an overlay over the root, so that the mount points can be made.
        script = [
            f"mount -t tmpfs tmpfs {scratch}; cd {scratch}; mkdir upper work root",
            f"mount -t overlay overlay -o lowerdir={self.container_root},upperdir=upper,workdir=work root",
        ]
        for source, destination, options in self.mounts():
            target = shlex.quote(f"root{destination}")
            script.append(f"mkdir -p {target}" if source.is_dir() else f"install -D /dev/null {target}")
            script.append(f"mount -o {','.join(options)} {source} {target}")
        environment = [*container["environment"], f"MIGD_SIM_STATE={SIM_STATE}"]
        # env sets the variables last, so that only the service runs with them.
        script += [
            f"mount -t proc proc root/proc; mount --bind {BOOT_ID} root{BOOT_ID}",
            *(f"mount --bind {self.root}/{path} root/{path}" for path in self.kernel_files),
            "mount -o remount,bind,ro root",
            "exec setpriv --bounding-set=-sys_boot,-sys_module env -i "
            + shlex.join([*environment, shutil.which("chroot"), "root", container["entrypoint"], *container["args"]]),
        ]
        (self.root / "run/migd/status.json").unlink(missing_ok=True)
        with open(self.root / "log", "w") as log:
            command = self.enter("unshare", "--mount", "--pid", "--fork", "sh", "-ec", "\n".join(script))
            self.service = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        (unshare,) = until(lambda: children(self.service.pid), self.log)
        (self.pid,) = until(lambda: children(unshare), self.log)

    def stop(self, grace=10):
        """Returns whether the service ended by itself."""
        os.kill(self.pid, signal.SIGTERM)
        try:
            return self.service.wait(grace) == 0
        except subprocess.TimeoutExpired:
            os.kill(self.pid, signal.SIGKILL)
            self.service.wait(30)
            return False
        finally:
            self.service = None

    def configure(self, settings, **files):
        """What patching the ExtensionServiceConfig does."""
        if self.service:
            assert self.stop(), self.log()
        self.files = {"/etc/migd/config.toml": settings, **files}
        self.machined.calls.clear()
        self.start()

    def log(self):
        return (self.root / "log").read_text()

    def status(self):
        path = self.root / "run/migd/status.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def wait(self, condition):
        def check():
            assert self.service.poll() is None, f"the service ended\n{self.log()}"
            return condition()

        return until(check, lambda: f"{self.log()}\n{self.status()}")

    def settled(self):
        """The status, once this start's boot job has ended."""
        self.wait(lambda: self.migctl("wait", "--timeout", "20s").returncode != 7 and self.status())
        self.wait(lambda: not self.status()["job"] and self.status()["state"] != "applying")
        return self.status()
