"""Two nodes that mount the same /etc/slurm."""

from pathlib import Path

import pytest

from cluster import EXAMPLES, GRES_CONF, LARGE, SETTINGS, SLURM_CONF, SMALL, Cluster, boot_host, on
from testhost import checked, eventually

ADDRESSES = {"gpu01": "192.0.2.1", "gpu02": "192.0.2.2", "gpu03": "192.0.2.3"}
LOCK = "/etc/slurm/.migd.lock"


class Member(Cluster):
    """One of several nodes. The controller runs on gpu01."""

    controller = "slurmctld.service"

    def __init__(self, lab, version, name, folder):
        self.version, self.name = version, name
        self.host = boot_host(lab, version, name, [f"--bind={folder}:/etc/slurm"])
        self.host.write("/etc/hosts", "127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in ADDRESSES.items()))

    def wire_to(self, other):
        """Joins the two hosts' networks, which reach nothing else."""
        cgroup = (other.host.folder / "cgroup").read_text().strip()
        init = Path(cgroup, "payload/init.scope/cgroup.procs").read_text().split()[0]
        with open(f"/proc/{init}/ns/net") as network:
            checked(self.host.command("ip link add wire type veth peer name wire netns /proc/self/fd/0"), stdin=network)

    def start(self, units):
        self.host.run(f"ip address add {ADDRESSES[self.name]}/24 dev wire && ip link set wire up && ldconfig")
        self.host.run(f"systemctl start driver-proc munge {units}")
        self.await_service()
        self.host.run(f"cp {EXAMPLES}/slurm.toml /etc/migd/config.d/ && systemctl daemon-reload")


@pytest.mark.slow
@on(["local", "dynamic"], always=["22.05-local", "24.11-local", "24.11-dynamic"])
def test_two_nodes_change_their_layouts_at_once_and_no_node_loses_a_device(hosts, tmp_path, version, kind):
    tmp_path.chmod(0o755)
    nodes = first, second = [Member(hosts, version, name, tmp_path) for name in ("gpu01", "gpu02")]
    first.wire_to(second)
    exported = first.host.migctl("export -o slurm")
    # One line stands for every node, and the other for a range. gpu03 is switched off.
    for_all, for_range = exported["gres_conf"]
    first.host.write(GRES_CONF, f"{for_all}\nNodeName=gpu[01-03] {for_range}\n")
    settings = SETTINGS.replace("(127.0.0.1)", "")
    static = "gpu03" if kind == "dynamic" else "gpu[01-03]"
    first.host.write(SLURM_CONF, f"{settings}NodeName={static} CPUs=1 Gres={exported['gres']}\n")
    if kind == "dynamic":
        for node in nodes:
            node.register_dynamically(exported["gres"])
    first.start("slurmctld slurmd")
    second.start("slurmd")

    # Each node reads the old files before either may write.
    applies = []
    for node, layout in zip(nodes, (LARGE, SMALL), strict=True):
        node.host.sim("fault create-gi pause nth=1")
        applies.append(node.host.spawn(f"migctl apply {layout}"))
        node.host.sim("wait-paused 120")
    first.host.run(f"systemd-run -u locker flock {LOCK} sleep 1d")
    eventually(lambda: first.host.run(f"flock -n {LOCK} true", check=False).returncode, "the files are locked")
    for node in nodes:
        node.host.sim("release")
    for node in nodes:
        waits = f"ls -l /proc/$(systemctl show -P MainPID migd-slurm@update)/fd | grep -q {LOCK}"
        eventually(lambda node=node, waits=waits: not node.host.run(waits, check=False).returncode, "it waits")
    first.host.run("systemctl stop locker")
    assert [apply.wait(120) for apply in applies] == [0, 0]

    first.await_true()
    if not second.in_service():
        # The controller is not on that host, so the last step is a person's.
        first.reload_controller()
    for node, profile, count in ((first, "3g.40gb", 4), (second, "1g.10gb", 14)):
        node.await_true()
        assert node.offered() == {profile: count}
        assert first.host.out(f"srun --immediate=20 --gres=gpu:nvidia_a100_{profile}:1 hostname") == node.name
    lines = first.host.read(GRES_CONF).splitlines()
    others = [line for line in lines if line.split()[0] not in ("NodeName=gpu01", "NodeName=gpu02")]
    assert others == [f"NodeName=gpu03 {line}" for line in exported["gres_conf"]] and len(lines) == 2 + 4 + 14
    assert f"NodeName=gpu03 CPUs=1 Gres={exported['gres']}\n" in first.host.read(SLURM_CONF)
