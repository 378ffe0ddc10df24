"""The machine behind a Node: simulated GPUs, `migd --platform container` and the agent, all in one folder."""

import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from control_plane import NAMESPACE, Relay
from testhost import BIN, eventually

RETRY_SECONDS = 0.3
# The daemon sees every process here, also those of test hosts. Any with /dev/nvidiaN open would count as on its GPU N.
FIRST_MINOR = 24
# A daemon under this wrapper sees no other process, so no login or container of this machine holds its reboot.
OWN_PIDS = ["unshare", "--pid", "--mount-proc", "--kill-child"]


def own_cgroups():
    """This process's folders in the hierarchies that migd reads."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    unified = subprocess.check_output(["findmnt", "-fn", "-t", "cgroup2", "-o", "TARGET"], text=True).strip()
    folders = [Path(unified + paths[""])]
    if paths.get("name=systemd", "/") != "/":
        folders.append(Path("/sys/fs/cgroup/systemd" + paths["name=systemd"]))
    return folders


class Machine:
    def __init__(self, node, root, driver):
        self.node, self.root = node, root
        self.driver_root = root / "driver"
        self.socket = root / "run/migd/migd.sock"
        self.agent = self.daemon = None
        self.processes, self.cgroups = [], []
        self.relay = Relay(node.plane.port, socket.create_server(("127.0.0.1", 0)))
        shutil.copytree(driver, self.driver_root)
        (root / "etc/migd/layouts.d").mkdir(parents=True)
        self.configure(f'driver-root = "{self.driver_root}"')
        self.use_token(node.token())
        self.install_gpus("2xA100-80GB")

    def close(self):
        for process in reversed(self.processes):
            process.kill()
            process.wait()
        self.relay.close()
        for cgroup in reversed(self.cgroups):
            cgroup.rmdir()

    def configure(self, text):
        (self.root / "etc/migd/config.toml").write_text(text + "\n")

    def use_token(self, token):
        port = self.relay.listener.getsockname()[1]
        (self.root / "kubeconfig").write_text(self.node.plane.kubeconfig(token, port))

    def spawn(self, command, **options):
        self.processes.append(subprocess.Popen(command, **options))
        return self.processes[-1]

    def start_daemon(self, *flags, wrapper=()):
        self.daemon = self.spawn([*wrapper, BIN / "migd", "--platform", "container", "--root", self.root, *flags])

    def agent_environment(self):
        return {
            "PATH": os.environ["PATH"],
            "NODE_NAME": self.node.name,
            "KUBECONFIG": str(self.root / "kubeconfig"),
            "DEFAULT_GPU_CLIENTS_NAMESPACE": NAMESPACE,
            "MIGD_ADDRESS": str(self.socket),
            "MIGD_LAYOUTS_DIR": str(self.root / "etc/migd/layouts.d"),
            "MIGD_POD_RESOURCES_DIR": str(self.root / "no-kubelet"),
            "MIGD_RETRY_INTERVAL": f"{int(RETRY_SECONDS * 1000)}ms",
        }

    def start_agent(self, wrapper=(), **environment):
        self.agent = self.spawn([*wrapper, BIN / "mig-node-agent"], env=self.agent_environment() | environment)

    def start(self, daemon_wrapper=(), **environment):
        """Starts both programs, and waits for the agent's first word."""
        self.start_daemon(wrapper=daemon_wrapper)
        eventually(lambda: '"state"' in self.migctl("status", "--json").stdout, "the daemon answers")
        self.start_agent(**environment)
        eventually(self.node.condition, "the agent publishes a condition")

    def stop_agent(self, how=signal.SIGTERM):
        self.agent.send_signal(how)
        return self.agent.wait(60)

    def migctl(self, *arguments):
        command = [BIN / "migctl", "--address", self.socket, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    def history(self):
        return json.loads(self.migctl("history", "--json").stdout)["jobs"]

    def sim(self, command):
        return subprocess.check_output([self.driver_root / "usr/bin/simctl", *command.split()], text=True)

    def install_gpus(self, gpus):
        self.sim(f"init {gpus}")
        file = self.driver_root / "var/lib/nvml-sim/state.json"
        state = json.loads(file.read_text())
        for gpu in state["gpus"]:
            gpu["minor"] += FIRST_MINOR
        file.write_text(json.dumps(state))

    def show(self):
        return json.loads(self.sim("show"))

    def count(self, counter):
        return self.show()["counters"][counter]

    def instances(self):
        return [sorted(instance["profile"] for instance in gpu["instances"]) for gpu in self.show()["gpus"]]

    def hold_next_change(self, layout):
        """Asks for a layout, and returns while the driver is in the middle of it."""
        self.sim("fault create-gi pause")
        self.node.ask(layout)
        self.sim("wait-paused 60")

    def await_polls(self, count):
        """Returns once the waiting agent has asked the daemon so many more times."""
        enough = self.count("sessions") + 2 * count
        eventually(lambda: self.count("sessions") >= enough, "the agent asks the daemon again")

    def run_on_gpu(self, pod, where, command="sleep"):
        """Starts a process of the pod on a GPU, in a cgroup named as kubelet would."""
        uid, users = pod["metadata"]["uid"], len(self.show()["users"])
        program = self.root / uid / command
        program.parent.mkdir()
        program.symlink_to(shutil.which("sleep"))
        process = self.spawn([self.driver_root / "usr/bin/simctl", "run", *where.split(), "--", program, "infinity"])
        for parent in own_cgroups():
            self.cgroups.append(parent / f"kubepods-pod{uid.replace('-', '_')}.slice")
            self.cgroups[-1].mkdir()
            (self.cgroups[-1] / "cgroup.procs").write_text(str(process.pid))
        self.node.kubelets.processes[uid] = process
        eventually(lambda: len(self.show()["users"]) > users, "the process is on the GPU")
