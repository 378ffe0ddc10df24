"""A test host with pools, device nodes and eight users."""

import json
import subprocess

from testhost import ANNOUNCE_MODULE, DEADLINE, DRIVER_ROOT, TOOLS, eventually

PROGRAMS = TOOLS / "leases"
USERS = [f"user{number}" for number in range(8)]
CAPS = f"{DRIVER_ROOT}/dev/nvidia-caps"
MANAGER = "org.nvidia.Mig1 /org/nvidia/Mig1 org.nvidia.Mig1"
# No driver is behind a simulated node, so an open that the device filter allows ends in ENXIO.
OPEN = """import errno, os, sys
for path in sys.argv[1:]:
    try:
        os.open(path, os.O_RDONLY)
    except OSError as error:
        if error.errno == errno.ENXIO:
            print(os.path.basename(path))
        else:
            assert error.errno == errno.EPERM, error
"""


def crowd_script(count, arguments):
    return f"for n in $(seq {count}); do (migctl --json run {arguments}; echo $?) & done; wait"


class PoolHost:
    def __init__(self, host, settings="", layers=()):
        self.host = host
        host.layers += layers
        host.configure(settings)
        host.write("/etc/nsswitch.conf", "passwd: files systemd\ngroup: files systemd\n")
        host.boot()
        host.run(f"for user in {' '.join(USERS)}; do useradd $user; done")
        host.sim("caps")
        host.migctl("apply all-on-demand")

    def leases(self):
        return self.host.migctl("leases")["leases"]

    def waiting(self):
        return self.host.migctl("leases")["waiting"]

    def start(self, arguments, user):
        """A `migctl run` whose command prints its PID and its UUID, and then lasts until its input ends."""
        command = f"exec env --default-signal migctl run {arguments} -- sh -c 'echo $$ $CUDA_VISIBLE_DEVICES; exec cat'"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.host.spawned.append(subprocess.Popen(self.host.command(command, user), text=True, **pipes))
        return self.host.spawned[-1]

    def granted(self, process):
        """The PID and the UUID that `start` prints."""
        line = process.stdout.readline()
        assert line, process.stderr.read()
        pid, uuid = line.split()
        return int(pid), uuid

    def end(self, process):
        process.communicate(timeout=DEADLINE)
        process.stdin = None
        return process.returncode

    def crowd(self, count, arguments, user):
        """Starts that many `migctl run ARGUMENTS` at once. The process prints the exit code of each."""
        return self.host.spawn(crowd_script(count, arguments), user)

    def await_waiting(self, count):
        return eventually(lambda: len(waiting := self.waiting()) == count and waiting, f"{count} requests wait")

    def states(self):
        return [lease["state"] for lease in self.leases()]

    def reload_driver(self):
        self.host.sim("reload", "release")
        self.host.run(["python3", "-c", ANNOUNCE_MODULE])

    def cut_power(self):
        self.host.power_cut()
        for node in (self.host.disk / DRIVER_ROOT[1:]).glob("dev/nvidia-caps/*"):
            node.unlink()
        self.host.boot()

    def reboot(self):
        self.host.run(f"rm -rf {CAPS}")
        self.host.reboot()

    def nodes(self):
        return set(self.host.out(f"ls {CAPS} 2>/dev/null || true").split())

    def nodes_of(self, uuid):
        for gpu in self.host.migctl("status")["gpus"]:
            for instance in gpu["mig"]["instances"]:
                if (compute := instance["compute"][0])["uuid"] == uuid:
                    return {f"nvidia-cap{part['cap_minor']}" for part in (instance, compute)}
        raise AssertionError(f"no device {uuid}")

    def openable(self, user):
        paths = [f"{CAPS}/{node}" for node in self.nodes()]
        return set(self.host.out(["python3", "-IS", "-c", OPEN, *paths], user=user).split())

    def assert_empty(self):
        """In the end there is no lease, request, instance or file, and no user can open a node."""
        eventually(lambda: not any(self.host.instances()), "every instance has gone")
        eventually(lambda: self.leases() == self.waiting() == [], "the ledger is empty")
        assert not any(self.host.instances()) and self.openable(USERS[0]) == set()
        assert self.host.out("find /run/migd/leases /run/cdi -type f -name 'migd*' -o -name '*.env'", check=False) == ""
        assert self.host.migctl("status")["state"] == "ready"

    def call(self, arguments, user):
        """The JSON that a method returns."""
        reply = self.host.out(f"busctl -j call {MANAGER} {arguments}", user=user)
        return json.loads(json.loads(reply)["data"][0])
