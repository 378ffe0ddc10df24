"""Real Slurm in a guest, with cgroups and ConstrainDevices=yes."""

from slurm_settings import slurm_settings
from testhost import eventually

SETTINGS = slurm_settings(
    "guest", ProctrackType="proctrack/cgroup", TaskPlugin="task/cgroup", MessageTimeout=100, BatchStartTimeout=300
)
SLURM_CONF = SETTINGS + "NodeName=guest NodeAddr=127.0.0.1 CPUs=1 Gres={}\n"


def start_slurm(guest, gres_types="gpu", last_lines=""):
    exported = guest.migctl("export -o slurm")
    guest.write("/etc/slurm/gres.conf", "\n".join([*exported["gres_conf"], ""]))
    settings = SLURM_CONF.format(exported["gres"]).replace("GresTypes=gpu", f"GresTypes={gres_types}")
    guest.write("/etc/slurm/slurm.conf", settings + last_lines)
    guest.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v2\nConstrainDevices=yes\n")
    guest.run("cp /usr/share/doc/migd/examples/slurm.toml /etc/migd/config.d/ && systemctl daemon-reload")
    # getaddrinfo answers only on a host with an address besides 127.0.0.1.
    guest.run("ip address add 127.0.0.2/8 dev lo")
    for unit in "munge", "slurmctld", "slurmd":
        guest.run(f"systemctl start {unit}")
    eventually(lambda: node(guest) == "idle", "the node is in service")


def node(guest, field="%T"):
    """A field of sinfo, by default the node's state."""
    return guest.out(f"sinfo --noheader --format={field}", check=False)
