"""A test host with real munge, slurmctld and slurmd, on simulated GPUs."""

import re
import shlex

import pytest

from slurm_settings import slurm_settings
from testhost import DRIVER_ROOT, eventually

NODE = "gpu01"
EXAMPLES = "/usr/share/doc/migd/examples"
SLURM_CONF = "/etc/slurm/slurm.conf"
GRES_CONF = "/etc/slurm/gres.conf"
OPTIONS = "/etc/default/slurmd"
# A controller that migd cannot tell from one on another machine: another unit, with files of its own.
REMOTE_CONF = "/srv/controller/slurm.conf"
SYSTEMS = {"22.05": "debian-12", "24.11": "debian-13"}
GPUS = "2xA100-80GB"
SMALL, LARGE = "all-1g.10gb", "all-3g.40gb"

SETTINGS = slurm_settings(
    NODE,
    SchedulerParameters="batch_sched_delay=0,sched_min_interval=0",
    MessageTimeout=5,
    BatchStartTimeout=2,
    MaxNodeCount=4,
)
NODE_LINE = f"NodeName={NODE} NodeAddr=127.0.0.1 CPUs=1 Gres={{}} Feature=fast # bought in May\n"

# getaddrinfo answers only on a host with an address besides 127.0.0.1.
ADDRESS_UNIT = """[Unit]
Before=munge.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=ip address replace 127.0.0.2/8 dev lo
[Install]
WantedBy=multi-user.target
"""
CONTROLLER_UNIT = f"""[Unit]
After=munge.service
[Service]
User=slurm
RuntimeDirectory=slurmctld
ExecStart=/usr/sbin/slurmctld -D -f {REMOTE_CONF}
[Install]
WantedBy=multi-user.target
"""
# As on a real host, a boot empties the folder of capability nodes.
DEVICES = f"""c /dev/nvidia0 0666 - - - 240:0
c /dev/nvidia1 0666 - - - 240:1
c /dev/nvidia2 0666 - - - 240:2
c /dev/nvidia3 0666 - - - 240:3
D! {DRIVER_ROOT}/dev/nvidia-caps 0755
L /dev/nvidia-caps - - - - {DRIVER_ROOT}/dev/nvidia-caps
"""
# Slurm's NVML plugin reads the kernel module's table of minors from /proc.
PROC_UNIT = f"""[Unit]
Before=munge.service migd.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=mount --rbind {DRIVER_ROOT}/proc/driver /proc/driver
[Install]
WantedBy=multi-user.target
"""


def on(kinds, always=()):
    """Runs a test on the cases in `always`, and with MIGD_EVERY_CASE on each version for each kind of node."""
    cases = [f"{version}-{kind}" for version in SYSTEMS for kind in kinds]
    assert set(always) <= set(cases)
    marks = {case: [] if case in always else [pytest.mark.every_case] for case in cases}
    return pytest.mark.parametrize(
        "version, kind", [pytest.param(*case.split("-"), marks=marks[case]) for case in cases]
    )


def boot_host(lab, version, name, nspawn_options=(), gpus=GPUS):
    """A host with Slurm's programs, and none of them running."""
    host = lab(gpus, driver_root=True, boot=False, system=SYSTEMS[version])
    host.nspawn_options = nspawn_options
    host.write("/etc/hostname", f"{name}\n")
    host.write("/etc/hosts", f"127.0.0.1 localhost {name}\n")
    host.write("/etc/tmpfiles.d/nvidia.conf", DEVICES)
    host.write("/etc/ld.so.conf.d/nvidia.conf", f"{DRIVER_ROOT}/usr/lib\n")
    host.write("/etc/systemd/system/address.service", ADDRESS_UNIT)
    host.write("/etc/systemd/system/driver-proc.service", PROC_UNIT)
    host.write("/etc/systemd/system/controller.service", CONTROLLER_UNIT)
    host.write("/etc/systemd/system/slurmctld.service.d/test.conf", "[Service]\nRuntimeDirectory=slurmctld\n")
    host.boot()
    host.write("/etc/slurm/cgroup.conf", f"CgroupPlugin={'cgroup/v1' if version == '22.05' else 'disabled'}\n")
    host.sim("caps")
    return host


class Cluster:
    """One node, set up for `layout` as an administrator would have. `kind` is `local`, `remote` or `dynamic`."""

    name = NODE

    def __init__(self, lab, version, kind, layout=SMALL, *, autodetect=False, integrated=True, gpus=GPUS):
        self.kind = kind
        self.controller = "slurmctld.service" if kind == "local" else "controller.service"
        self.version = version
        host = self.host = boot_host(lab, version, NODE, gpus=gpus)
        host.migctl(f"apply {layout}")
        exported = host.migctl("export -o slurm")
        host.write(
            GRES_CONF, "\n".join(["# Ours", *(["AutoDetect=nvml"] if autodetect else exported["gres_conf"]), ""])
        )
        settings = SETTINGS + ("" if kind == "dynamic" else NODE_LINE.format(exported["gres"]))
        host.write(SLURM_CONF, settings)
        host.write(REMOTE_CONF, settings)
        if kind == "dynamic":
            self.register_dynamically(exported["gres"])
        units = f"address driver-proc munge {self.controller} slurmd"
        host.run(f"ldconfig && SYSTEMCTL_SKIP_SYSV=1 systemctl enable --now {units}")
        self.await_service()
        if integrated:
            host.run(f"cp {EXAMPLES}/slurm.toml /etc/migd/config.d/ && systemctl daemon-reload")

    def register_dynamically(self, gres):
        self.host.write(OPTIONS, f"SLURMD_OPTIONS=\"-Z --conf 'CPUs=1 Gres={gres} Feature=fast'\"\n")

    def node(self):
        """The node's state flags, its drain reason and its GPU counts. All are empty if the controller has none."""
        text = self.host.run(f"scontrol show node {self.name}", check=False).stdout

        def field(pattern):
            return "".join(re.findall(rf"(?m)^ +{pattern}", text))

        counts = {name: int(count) for name, count in re.findall(r"gpu:\w*?_(\dg[^:]+):(\d+)", field("Gres=(.*)"))}
        flags = set(field(r"State=(\S+)").split("+")) - {""}
        # 24.11 goes on showing a reason after a resume.
        return flags, field(r"Reason=(.*?)(?: \[\S+\])?$") if flags & {"DRAIN", "DOWN"} else "", counts

    def in_service(self):
        flags = self.node()[0] - {"DYNAMIC_NORM", "COMPLETING", "PLANNED"}
        return flags in ({"IDLE"}, {"MIXED"}, {"ALLOCATED"})

    def await_service(self):
        eventually(self.in_service, "the node is in service")

    def await_rest(self):
        units = "systemctl list-units --plain --no-legend --state=active,activating 'migd-slurm*.service'"
        eventually(lambda: not self.host.out(units), "the integration has nothing left to do")

    def await_true(self):
        def is_true():
            assert not self.is_false()
            return self.offered() == self.existing() and self.in_service() and self.host.active("slurmd.service")

        eventually(is_true, "the node is in service with its true GRES")

    def is_false(self):
        """Whether Slurm would start a job on devices other than those that exist."""
        before, offered = self.existing(), self.offered()
        can_run = self.in_service() and self.host.active("slurmd.service")
        return can_run and offered != before and (self.existing(), self.offered()) == (before, offered)

    def doctor(self):
        (finding,) = [it for it in self.host.migctl("doctor", code=None)["findings"] if it["check"] == "slurm"]
        return finding

    def set_remote_gres(self, gres=None):
        gres = gres or self.host.migctl("export -o slurm")["gres"]
        self.host.write(REMOTE_CONF, SETTINGS + NODE_LINE.format(gres))
        self.reload_controller()

    def reload_controller(self):
        """What migd tells a person to do."""
        self.host.run(f"systemctl restart {self.controller}" if self.version == "22.05" else "scontrol reconfigure")

    def set_up_anew(self, gres, gres_conf, gres_types="gpu"):
        """Gives a node with a local controller other GRES, as an administrator would."""
        self.host.run("systemctl stop slurmd slurmctld && rm -r /var/lib/slurm/slurmctld/*")
        self.host.write(GRES_CONF, gres_conf)
        self.host.write(SLURM_CONF, SETTINGS.replace("=gpu\n", f"={gres_types}\n") + NODE_LINE.format(gres))
        self.host.run("systemctl start slurmctld slurmd")
        self.await_service()

    def assert_refuses(self, words, layout=LARGE):
        """`plan`, `doctor` and `apply` all say these words, and nothing has been touched."""
        host = self.host

        def state():
            files = host.out(f"cat {GRES_CONF} {SLURM_CONF} {OPTIONS}")
            return host.changes(), files, self.node(), host.out(f"systemctl show -p MainPID slurmd {self.controller}")

        before = state()
        assert words in host.migctl(f"plan {layout}", code=None)["refusal"]["message"]
        finding = self.doctor()
        assert finding["severity"] != "ok" and words in f"{finding['message']} {finding['remedy']}"
        job = host.migctl(f"apply {layout}", code=3)
        assert job["result"] == "refused" and words in job["error"]["message"]
        assert state() == before

    def do_as_told(self):
        """What the administrator of a remote controller does on reading the drain reason."""
        self.set_remote_gres(
            eventually(lambda: re.search(r"set Gres=(\S+)", self.reason()), "migd says what to set")[1]
        )

    def reason(self):
        return self.node()[1]

    def offered(self):
        return self.node()[2]

    def existing(self):
        profiles = sum(self.host.instances(), [])
        return {profile: profiles.count(profile) for profile in profiles}

    def gpus_in_gres_conf(self):
        """Their indexes, which are not the numbers of their device nodes."""
        minors = [gpu["minor"] for gpu in self.host.migctl("status")["gpus"]]
        return {minors.index(int(minor)) for minor in re.findall(r"=/dev/nvidia(\d+)", self.host.read(GRES_CONF))}

    def srun(self, profile):
        """What a job for one such device sees as CUDA_VISIBLE_DEVICES, or None if Slurm refuses it."""
        command = f"srun --immediate=20 --gres=gpu:nvidia_a100_{profile}:1 printenv CUDA_VISIBLE_DEVICES"
        done = self.host.run(command, check=False)
        if "Requested node configuration is not available" in done.stderr or "Invalid generic resource" in done.stderr:
            return None
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, profile, opens=None):
        """Starts a job that is given one such device, and opens only what `opens` names. It ends with `finish`."""
        script = 'f=/tmp/began-$SLURM_JOB_ID; echo "$CUDA_VISIBLE_DEVICES" >$f; while test -e $f; do sleep 0.2; done'
        if opens:
            script = f"{self.host.simctl} run {opens} -- sh -c {shlex.quote(script)}"
        gres = [f"--gres=gpu:nvidia_a100_{profile}:1"] if profile else []
        job = self.host.out(["sbatch", "--parsable", "--no-requeue", "-o", "/dev/null", *gres, "--wrap", script])
        eventually(lambda: self.host.exists(f"/tmp/began-{job}"), f"job {job} runs")
        return job

    def job_state(self, job):
        return self.host.out(f"squeue --noheader --states=all --jobs={job} --format=%T")

    def finish(self, job):
        assert self.job_state(job) == "RUNNING"
        self.host.run(f"rm /tmp/began-{job}")
        eventually(lambda: self.job_state(job) == "COMPLETED", f"job {job} has completed")

    def drain(self, reason):
        self.host.run(["scontrol", "update", f"NodeName={NODE}", "State=DRAIN", f"Reason={reason}"])

    def resume(self):
        self.host.run(f"scontrol update NodeName={NODE} State=RESUME")
