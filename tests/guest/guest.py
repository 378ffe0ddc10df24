"""A test host with its own kernel, under QEMU. It has the stand-in module, and no network.

Its monotonic clock is not the test's, and starts again at each boot. So `events` and `changes` cover only this boot.
"""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from channel import Channel
from testhost import DEADLINE, ROUTINE, SCRIPT, Host, checked, eventually, words_of

HERE = Path(__file__).resolve().parent
MACHINE = HERE / "machine.sh"


class Guest(Host):
    def __init__(self, name, system):
        super().__init__(name, system)
        self.root = checked([SCRIPT, "build-root"], env=os.environ | {"TESTHOST_SYSTEM": system}).strip()
        self.layers += [HERE / "layer", checked([MACHINE, "build-module", self.root]).strip()]
        self.selinux = False
        self.kernel_words = []
        self.earlier_reboots = 0

    def add_driver(self, layer, gpus, driver_root):
        assert not driver_root, "a guest's driver is at /"
        super().add_driver(layer, gpus, driver_root)
        self.write("/var/lib/nvml-sim/needs-module", "")

    # Power

    def boot(self, wait=True):
        """The first boot makes the disks. What is written later while the guest is off does not reach them."""
        if not (self.folder / "root.img").exists():
            layers = ":".join(map(str, [self.disk, *self.layers]))
            labels = {"GUEST_SELINUX": "1"} if self.selinux else {}
            checked([MACHINE, "make-disks", self.root, self.folder, layers], env=os.environ | labels)
        words = self.kernel_words + (["security=selinux", "enforcing=0"] if self.selinux else [])
        ours, theirs = socket.socketpair()
        with theirs, open(self.folder / "console.log", "a") as console:
            # QEMU ends with this process, however that ends.
            command = ["setpriv", "--pdeathsig", "KILL", MACHINE, "emulate", self.root, self.folder, *words]
            self.qemu = subprocess.Popen(command, stdin=theirs, stdout=console, stderr=console)
        self.channel, self.powered = Channel(ours), True
        eventually(lambda: self.channel.boots or self.has_crashed(), "the guest's agent has started")
        assert not self.has_crashed()
        self.wait_boot(finished=wait)

    def console(self):
        log = self.folder / "console.log"
        return log.read_text(errors="replace") if log.exists() else ""

    def has_crashed(self):
        return not self.channel.is_open or "Kernel panic" in self.console()

    def reboots(self):
        return self.earlier_reboots + len(self.channel.boots) - 1

    def power_cut(self):
        """Loses the guest's page cache, and keeps every write that has reached a disk."""
        self.qemu.kill()
        self.qemu.wait(DEADLINE)
        self.earlier_reboots, self.powered = self.reboots(), False

    def destroy(self):
        if self.powered:
            self.power_cut()
        shutil.rmtree(self.folder)
        return subprocess.CompletedProcess([], 0)

    # Commands

    def execute(self, command, user=None, *, input, timeout=DEADLINE, text=True):
        started = self.channel.start(words_of(command, user), input.encode() if text else input, text)
        output = started.communicate(timeout)
        return subprocess.CompletedProcess(command, started.returncode, *output)

    def spawn(self, command, user=None):
        return self.channel.start(words_of(command, user))

    def now(self):
        """The clock of `events` and `changes`, to a hundredth of a second."""
        return float(self.read("/proc/uptime").split()[0])

    def last_words(self):
        """The end of the console, and of the journal if the guest answers."""
        lines = self.console().splitlines()[-30:]
        if self.powered and self.channel.boots and not self.has_crashed():
            try:
                done = self.run("journalctl -n 300 -o short-monotonic --no-hostname", check=False, timeout=120)
                lines += [line for line in done.stdout.splitlines() if not ROUTINE.search(line)][-100:]
            except subprocess.TimeoutExpired:
                lines.append("The guest does not answer.")
        return "\n".join(lines)
