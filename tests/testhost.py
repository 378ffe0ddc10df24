"""Disposable hosts with real systemd, dbus, polkit and journald, over testhost.sh. Only the GPUs are simulated."""

import itertools
import json
import os
import re
import shlex
import subprocess
import time
from collections import namedtuple
from functools import cached_property
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("MIGD_BIN", PROJECT / "target/debug")).resolve()
LAB = Path(os.environ.get("TESTHOST_DIR", "/var/tmp/migd-testhosts"))
TOOLS = Path(os.environ.get("MIGD_TOOLS", Path.home() / ".cache/migd-tools"))
SCRIPT = PROJECT / "tests/testhost.sh"
DEADLINE = int(os.environ.get("TESTHOST_DEADLINE", 120))
DRIVER_ROOT = "/opt/nvml-sim"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
# What every boot and shutdown logs.
ROUTINE = re.compile(r" systemd-journald\[| systemd\[1\]: .*(systemd-|\.mount|\.target|\.slice|getty)")

NOTE_EVENT = """#!/usr/bin/python3 -IS
import sys, time
with open("/var/log/stand-ins", "a") as log:
    log.write(f"{sys.argv[1]} {sys.argv[2]} {time.monotonic()}\\n")
"""

# What the kernel sends when the module loads. A test host has a network namespace of its own, so only it hears this.
ANNOUNCE_MODULE = """
import socket
KOBJECT_UEVENT, KERNEL_GROUP = 15, 1
uevents = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, KOBJECT_UEVENT)
uevents.sendto(b"add@/module/nvidia\\0ACTION=add\\0DEVPATH=/module/nvidia\\0SUBSYSTEM=module\\0", (0, KERNEL_GROUP))
"""

# `time` is CLOCK_MONOTONIC, as in the simulator's log and in time.monotonic(). It runs on across a host's reboots.
Event = namedtuple("Event", "unit what time")


def eventually(condition, what, timeout=DEADLINE):
    """Returns the condition's first true value."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value


def checked(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} exited {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def words_of(command, user=None):
    """Text goes to sh; a list is taken word for word."""
    words = ["sh", "-c", command] if isinstance(command, str) else [str(word) for word in command]
    become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "--reset-env"] if user else []
    return become + words


class Stage:
    """What hosts are made from. Each part is built once, when first asked for."""

    def __init__(self, folder):
        assert os.geteuid() == 0, "test hosts need root: run `make test`, or pytest through sudo"
        self.folder = folder
        checked([SCRIPT, "build-root"])

    @cached_property
    def migd(self):
        checked(["make", "-C", PROJECT, "install", f"DESTDIR={self.folder}/migd", f"BIN={BIN}"], umask=0o022)
        return self.folder / "migd"

    @cached_property
    def driver(self):
        """Holds opt/nvml-sim, which is a driver root by itself."""
        checked([PROJECT / "tests/nvml-sim/install", f"{self.folder}/driver{DRIVER_ROOT}"], umask=0o022)
        return self.folder / "driver"


class Lab:
    """Makes hosts, and destroys them on leaving its `with`."""

    live = []
    numbers = itertools.count()

    def __init__(self, stage, kind=None):
        """`kind` is a subclass of Host."""
        self.stage, self.kind, self.hosts = stage, kind or Host, []

    def __call__(self, gpus="2xA100-80GB", *, migd=True, driver_root=False, boot=True, system=""):
        """`gpus` is what `simctl init` takes, or None for a host with no driver files. For `system`, see SCRIPT."""
        if system:
            checked([SCRIPT, "build-root"], env=os.environ | {"TESTHOST_SYSTEM": system})
        host = self.kind(f"test-{os.getpid()}-{next(self.numbers)}", system)
        self.hosts.append(host)
        self.live.append(host)
        if migd:
            host.layers.append(self.stage.migd)
        if gpus:
            host.add_driver(self.stage.driver, gpus, driver_root)
        if boot:
            host.boot()
        return host

    def __enter__(self):
        return self

    def __exit__(self, *_):
        failures = [done for host in self.hosts if (done := host.destroy()).returncode]
        self.live[:] = [host for host in self.live if host not in self.hosts]
        assert not failures


class Host:
    def __init__(self, name, system=""):
        self.name, self.system, self.layers, self.spawned = name, system, [], []
        self.folder = LAB / "hosts" / name
        self.disk = self.folder / "upper"
        self.disk.mkdir(parents=True)
        self.simctl = "simctl"
        self.powered = False
        self.nspawn_options = []
        self.write("/usr/local/bin/note-event", NOTE_EVENT, mode=0o755)

    def add_driver(self, layer, gpus, driver_root):
        staged = layer / DRIVER_ROOT[1:]
        self.layers.append(layer if driver_root else staged)
        prefix = DRIVER_ROOT if driver_root else ""
        self.simctl = f"{prefix}/usr/bin/simctl"
        state = Path(f"{self.disk}{prefix}/var/lib/nvml-sim")
        state.mkdir(parents=True)
        state.chmod(0o777)
        checked([staged / "usr/bin/simctl", "init", *gpus.split()], env={"MIGD_SIM_STATE": state / "state.json"})
        if driver_root:
            self.write("/etc/migd/config.d/driver.toml", f'driver-root = "{DRIVER_ROOT}"\n')

    # Power

    def boot(self, wait=True):
        layers = ":".join(map(str, self.layers))
        settings = {"TESTHOST_LAYERS": layers, "TESTHOST_SYSTEM": self.system}
        checked([SCRIPT, "boot", self.name, *self.nspawn_options], env=os.environ | settings)
        self.powered = True
        self.wait_boot(finished=wait)

    def wait_boot(self, old=None, finished=True):
        """Waits for a boot whose id is not `old`: until it has finished, or only until systemd and the bus answer."""
        states = ("running", "degraded") if finished else ("running", "degraded", "starting")
        ask = f"cat {BOOT_ID} && systemctl -q is-active dbus && systemctl is-system-running"
        if finished:
            ask += " --wait"

        def booted():
            words = self.run(ask, check=False).stdout.split()
            return len(words) == 2 and words[0] != old and words[1] in states

        eventually(booted, f"{self.name} has booted")

    def boot_id(self):
        return self.out(["cat", BOOT_ID])

    def reboot(self, wait=True):
        old = self.boot_id()
        self.run("systemctl reboot", check=False)  # The shutdown may end the command.
        self.wait_boot(old, finished=wait)

    def reboots(self):
        """How often the host has rebooted itself. A power cut does not count."""
        return (self.folder / "console.log").read_text(errors="replace").count("nspawn exited with 133")

    def power_cut(self):
        checked([SCRIPT, "power-cut", self.name])
        self.powered = False

    def destroy(self):
        done = subprocess.run([SCRIPT, "destroy", self.name], capture_output=True, text=True)
        for process in self.spawned:
            process.kill()
            process.communicate()
        return done

    # Commands

    def command(self, command, user=None):
        """The outer command line that runs `command` inside."""
        return [str(SCRIPT), "exec", self.name, *words_of(command, user)]

    def execute(self, command, user=None, *, input, timeout=DEADLINE, text=True):
        return subprocess.run(self.command(command, user), input=input, capture_output=True, text=text, timeout=timeout)

    def run(self, command, *, user=None, check=True, input="", timeout=DEADLINE):
        done = self.execute(command, user, input=input, timeout=timeout)
        assert not check or done.returncode == 0, f"{command} exited {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def out(self, command, **options):
        return self.run(command, **options).stdout.strip()

    def spawn(self, command, user=None):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.spawned.append(subprocess.Popen(self.command(command, user), text=True, **pipes))
        return self.spawned[-1]

    def migctl(self, arguments, code=0, **options):
        """Runs `migctl --json ARGUMENTS`, checks its exit code unless that is None, and returns what it printed."""
        done = self.run(f"migctl --json {arguments}", check=False, **options)
        assert done.stdout, f"migctl {arguments} exited {done.returncode}\n{done.stderr}"
        reply = json.loads(done.stdout)
        brief = {key: value for key, value in reply.items() if key != "gpus"}
        assert code in (None, done.returncode), f"migctl {arguments} exited {done.returncode}\n{brief}\n{done.stderr}"
        return reply

    # Files

    def write(self, path, content, mode=0o644):
        """Takes text or bytes. Also works while the host is off."""
        data = content.encode() if isinstance(content, str) else content
        if self.powered:
            script = f'mkdir -p "$(dirname "$0")" && cat >"$0" && chmod {mode:o} "$0"'
            done = self.execute(["sh", "-c", script, path], input=data, text=False)
            assert done.returncode == 0, done.stderr
        else:
            file = Path(f"{self.disk}{path}")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            file.chmod(mode)

    def copy_in(self, source, path):
        self.write(path, Path(source).read_bytes(), mode=Path(source).stat().st_mode & 0o777)

    def read(self, path):
        return self.run(["cat", path]).stdout

    def exists(self, path):
        return self.out(f"test -e {shlex.quote(path)} && echo yes || echo no") == "yes"

    def configure(self, text):
        """Replaces the test's own settings file."""
        self.write("/etc/migd/config.d/test.toml", text + "\n")
        if self.powered:
            self.run("systemctl daemon-reload")

    # The simulated machine

    def sim(self, *commands):
        return self.run(" && ".join(f"{self.simctl} {command}" for command in commands)).stdout

    def machine(self):
        return json.loads(self.sim("show"))

    def changes(self):
        return json.loads(self.sim("log"))

    def instances(self):
        """The profiles on each GPU, sorted."""
        return [sorted(instance["profile"] for instance in gpu["instances"]) for gpu in self.machine()["gpus"]]

    def placements(self):
        """For each GPU, None while MIG is off, and otherwise (start, profile, compute slices) of each instance."""
        return [
            [(gi["start"], gi["profile"], [ci["slices"] for ci in gi["compute"]]) for gi in gpu["instances"]]
            if gpu["enabled"]
            else None
            for gpu in self.machine()["gpus"]
        ]

    def set_polkit_rule(self, body):
        """Makes this JavaScript, which sees `action` and `subject`, the host's one rule of its own."""
        rule = f"polkit.addRule(function (action, subject) {{ {body} }});\n"
        self.write("/etc/polkit-1/rules.d/50-test.rules", rule)
        self.run("systemctl restart polkit.service")

    # Units

    def stand_in(self, name, *, command="sleep infinity", unit="", service="", start=True):
        """Adds a service that notes its starts and stops. With `start` it is enabled, and started if the host is on."""
        self.write(
            f"/etc/systemd/system/{name}",
            f"[Unit]\nStartLimitIntervalSec=0\n{unit}\n"
            f"[Service]\nExecStartPre=+note-event %n start\nExecStart={command}\nExecStopPost=+note-event %n stop\n"
            f"{service}\n[Install]\nWantedBy=multi-user.target\n",
        )
        if self.powered:
            self.run(["systemctl", "enable", "--now", name] if start else "systemctl daemon-reload")
        elif start:
            wants = self.disk / "etc/systemd/system/multi-user.target.wants"
            wants.mkdir(exist_ok=True)
            (wants / name).symlink_to(f"/etc/systemd/system/{name}")

    def events(self, unit=None, since=0):
        """The stand-ins' starts and stops, oldest first, from every boot."""
        rows = [line.split() for line in self.out("touch /var/log/stand-ins; cat /var/log/stand-ins").splitlines()]
        events = [Event(name, what, float(when)) for name, what, when in rows]
        return [event for event in events if unit in (None, event.unit) and event.time >= since]

    def show(self, unit, name):
        return self.out(["systemctl", "show", "--value", "-p", name, unit])

    def active(self, unit):
        return self.show(unit, "ActiveState") == "active"

    def journal(self, *matches):
        lines = self.out(["sh", "-c", 'journalctl --sync && journalctl -q --all -o json "$@"', "sh", *matches])
        return [json.loads(line) for line in lines.splitlines()]

    def last_words(self):
        """The end of the journal, read from the disk so that it also works on a host that is off or stuck."""
        command = ["journalctl", "-D", self.disk / "var/log/journal", "-o", "short-monotonic", "--no-hostname"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        lines = [line for line in (done.stdout + done.stderr).splitlines() if not ROUTINE.search(line)]
        return "\n".join(lines[-100:])
