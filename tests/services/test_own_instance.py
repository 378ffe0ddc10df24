"""Five kinds of service each find their own instance, and restart only when that changes."""

import pytest

from host_checks import at_rest, failed_units, history, message
from model_host import ONE, THREE, TWO, WIDE
from testhost import ANNOUNCE_MODULE, DRIVER_ROOT, TOOLS, eventually

FIRST = [("3g", "chat", "model@chat"), ("2g", "asr", "simple@asr"), ("1g", "rerank", "quadlet")]
SECOND = [("3g", "stack", "stack"), ("2g", "embed", "model@embed")]
UNITS = [unit for _, _, unit in FIRST + SECOND]
OWN = {"chat": (0, THREE), "asr": (0, TWO), "rerank": (0, ONE), "stack": (1, THREE), "embed": (1, TWO)}

# A test host has no overlay or network to offer, and may not load device filters. The simulator needs the host's boot
# id, which is in /proc.
PODMAN = "podman --storage-driver=vfs --network-backend=cni"
SHARED = " ".join(f"-v {path}:{path}" for path in ("/usr", "/proc", "/var/log", DRIVER_ROOT))
RUN = f"{PODMAN} run --rm --replace --network=none --cgroups=disabled --stop-signal=KILL {SHARED}"


def container(name, options=""):
    return f"{RUN} {options} --name {name} --device nvidia.com/migd={name} --rootfs /opt/image serve-model {name}"


def scoped(command, digit):
    """Runs a command in a scope such as podman makes for a container."""
    return f"systemd-run --quiet --collect --scope --unit libpod-{digit * 64} {command}"


# Writes a unit as podman's quadlet does, which Debian 12 lacks.
QUADLET = f"""#!/bin/sh
cat >"$1/quadlet.service" <<END
[Service]
ExecStart={container("rerank")}
ExecStop={PODMAN} rm --force --ignore rerank
SuccessExitStatus=137
END
mkdir -p "$1/multi-user.target.wants" && ln -s ../quadlet.service "$1/multi-user.target.wants"
"""
STACK = f"""[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={scoped(container("stack", "-d"), "a")}
ExecStop={PODMAN} rm --force --ignore stack
[Install]
WantedBy=multi-user.target
"""


@pytest.fixture
def site(models):
    site = models(driver_root=True)
    host = site.host
    host.layers.append(TOOLS / "leases")
    host.write("/etc/containers/containers.conf", "[containers]\nkeyring = false\ndefault_ulimits = []\n")
    host.write("/etc/systemd/system/stack.service", STACK)
    host.configure('[clients]\nstop = ["model@*.service", "simple@*.service", "dcgm.service"]')
    host.stand_in("dcgm.service")
    site.save(FIRST, SECOND)
    host.boot()
    host.sim("caps")
    host.run(f"cd {DRIVER_ROOT}/dev && for minor in 0 1 ctl; do mknod nvidia$minor c 61 0; done")
    host.run("mkdir /opt/image && cd /opt/image && for it in bin lib lib64; do ln -s usr/$it; done")
    host.write("/etc/systemd/system-generators/quadlet", QUADLET, mode=0o755)
    host.run("systemctl enable model@chat simple@asr stack model@embed")
    host.migctl("apply serve")
    site.await_serving(OWN)
    return site


def announce(host, action):
    host.run(["python3", "-IS", "-c", ANNOUNCE_MODULE.replace("add", action)])


def test_after_a_reboot_a_late_driver_and_a_reload(site):
    host = site.host
    host.reboot()
    site.await_serving(OWN)
    assert (len(site.starts()), failed_units(host)) == (10, [])

    # The driver comes after the gate has given up.
    host.write("/etc/migd/config.d/late.toml", '[boot]\ndriver-timeout = "1s"\n')
    host.sim("set driver=absent")
    host.reboot()
    assert (len(site.starts()), site.files()) == (10, set())
    host.sim("set driver=loaded")
    announce(host, "add")
    site.await_serving(OWN)
    at_rest(host)

    host.run(["systemctl", "stop", *UNITS])
    host.sim("reload", "set driver=absent")
    announce(host, "remove")
    eventually(lambda: not site.files() and not host.out("ls /run/cdi"), "the files have gone with the driver", 20)
    assert host.run("systemctl start model@chat", check=False).returncode
    host.sim("set driver=loaded")
    announce(host, "add")
    site.await_serving(OWN)
    assert at_rest(host)["state"] == "ready" and len(site.starts()) == 20
    site.assert_never_astray({name: [place] for name, place in OWN.items()})


def test_only_the_service_whose_instance_changes_restarts(site):
    host = site.host
    with site.restarting(UNITS, "simple@asr"):
        assert "simple@asr.service" in host.migctl("resize asr 1g.20gb")["stopped"]
    with site.restarting(UNITS, "stack"):
        host.migctl("resize stack 2g")
    with site.restarting(UNITS, "quadlet"):
        host.migctl("resize rerank 1g.10gb+me")
    now = OWN | {"asr": (0, WIDE), "stack": (1, TWO), "rerank": (0, f"{ONE}+me")}
    site.await_serving(now)
    with site.restarting(UNITS, "simple@asr", "quadlet", "stack"):
        host.migctl("apply serve")
    site.await_serving(OWN)

    with site.restarting(UNITS):
        host.migctl("add 1g --gpu 1")
        host.migctl("remove 1g --gpu 1")
        site.save(FIRST[::-1], SECOND[::-1])
        assert host.migctl("apply serve")["stopped"] == []
        assert "It can be 1g.10gb" in message(host.migctl("resize asr 4g", code=2))

    # A container that is not the stack's stays when the stack stops.
    stranger = scoped(container("stack", "-d").replace("--name stack", "--name other") + "-other", "b")
    host.run(stranger)
    site.await_serving(OWN | {"stack-other": (1, THREE)})
    assert host.migctl("resize stack 1g", code=3)["error"]["kind"] == "InUse"
    site.await_serving(OWN | {"stack-other": (1, THREE)})
    host.run(f"{PODMAN} rm --force other")

    host.migctl("add 1g --gpu 1 --name spare")
    (spare,) = [it["start"] for it in host.machine()["gpus"][1]["instances"] if it["profile"] == ONE]
    host.configure(
        '[clients]\nstop = ["model@*.service", "simple@*.service"]\n[drift]\ninterval = "1s"\naction = "repair"'
    )
    with site.restarting(UNITS):
        host.sim(f"destroy 1 at={spare}")
        host.run("systemctl reload migd")
        eventually(lambda: history(host)[-1]["kind"] == "repair", "the drift is repaired", 30)
    assert (ONE in host.instances()[1], site.serving(), site.files()) == (True, OWN, {*OWN, "spare"})
