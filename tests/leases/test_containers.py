"""CDI devices under real podman, and the containers and processes that hold a lease or a name.

nvidia-ctk is a stand-in.
"""

import json

import pytest

from pool_host import CAPS, PROGRAMS, USERS
from testhost import DRIVER_ROOT, eventually

LIBRARY = f"{DRIVER_ROOT}/usr/lib/libnvidia-ml.so.1"
# A test host has no overlay or network to offer, and may not load device filters.
PODMAN = "podman --storage-driver=vfs --network-backend=cni"
RUN = f"{PODMAN} run --rm --network=none --cgroups=disabled"
# Each process starts the next and exits, as many times as its argument says.
LAUNCHER = "if [ $1 = 0 ]; then echo $$; exec sleep infinity; fi\nCUDA_VISIBLE_DEVICES=0 sh $0 $(($1 - 1)) &\n"
KEEP_OPEN = "import os, signal, sys; os.open(sys.argv[1], os.O_PATH); print(os.getpid()); signal.pause()"


def nvidia_spec(origin):
    """As nvidia-ctk would write it. /dev/null stands in for the control node."""
    edits = {
        "env": [f"ORIGIN={origin}"],
        "deviceNodes": [{"path": "/dev/nvidiactl", "hostPath": "/dev/null"}],
        "mounts": [{"hostPath": LIBRARY, "containerPath": "/usr/lib/libnvidia-ml.so.1", "options": ["ro", "bind"]}],
    }
    devices = [{"name": "all", "containerEdits": {"env": ["WHOLE=1"]}}]
    return json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": edits})


def container_site(pool, gpus):
    site = pool(gpus, layers=[PROGRAMS])
    host = site.host
    host.write("/etc/containers/containers.conf", "[containers]\nkeyring = false\ndefault_ulimits = []\n")
    host.run("mkdir -p /opt/image/bin && cp /bin/busybox /opt/image/bin && busybox --install /opt/image/bin")
    host.run(f"cd {DRIVER_ROOT}/dev && for minor in 0 1 ctl; do mknod nvidia$minor c 61 0; done")
    return site


def container(script, options="", devices=("infer",)):
    wanted = [f"--device=nvidia.com/migd={name}" for name in devices]
    return [*RUN.split(), *options.split(), *wanted, "--rootfs", "/opt/image", "sh", "-c", script]


def start(host, command, user=None):
    """Starts a command, and returns the first line that it prints."""
    process = host.spawn(command, user)
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line.strip()


def test_podman_gives_a_container_its_named_lease_before_and_after_a_reboot(pool):
    site = container_site(pool, "RTX-PRO-6000")
    host = site.host
    # The kernel lists a GPU's DRM nodes in sysfs, which a test host has no simulation of.
    drm = f"/sys/bus/pci/devices/{host.migctl('status')['gpus'][0]['address']}/drm"
    host.run(f"mount -t tmpfs tmpfs /sys/bus/pci/devices && mkdir -p {drm}/renderD128 {drm}/controlD64")
    host.run(f"systemctl restart migd && mkdir {DRIVER_ROOT}/dev/dri && mknod {DRIVER_ROOT}/dev/dri/renderD128 c 61 0")
    lease = host.migctl("acquire 1g --name infer")
    assert "gets no driver libraries" in lease["warnings"][0]

    def assert_contained(origin):
        (now,) = [each for each in site.leases() if each["name"] == "infer"]
        assert [now[key] for key in ("id", "address", "start")] == [lease[key] for key in ("id", "address", "start")]
        script = """echo "$ORIGIN,$WHOLE,$CUDA_VISIBLE_DEVICES,$NVIDIA_VISIBLE_DEVICES,$MIGD_LEASE"
            ls /dev/nvidiactl /dev/dri /usr/lib/libnvidia-ml.so.1 /dev/nvidia-caps/*; cat /dev/nvidia-caps/*"""
        done = host.run(container(script, "-e CUDA_VISIBLE_DEVICES=0 -e NVIDIA_VISIBLE_DEVICES=all"), check=False)
        variables, *files = done.stdout.split() or [done.stderr]
        assert variables == f"{origin},,0,void,{now['id']}" and "No such device" in done.stderr
        libraries = {"libnvidia-ml.so.1"} if origin else set()
        assert {file.split("/")[-1] for file in files} == site.nodes_of(now["uuid"]) | {"nvidiactl"} | libraries
        assert f"CUDA_VISIBLE_DEVICES={now['uuid']}" in host.read("/run/migd/leases/infer.env")

    assert_contained("")

    # With no spec of NVIDIA's, migd asks the toolkit: here one from before 1.19, which knows no device `none`.
    toolkit = f"#!/bin/sh\necho level=info >&2\ncase $* in *=none*) exit 1;; esac\necho '{nvidia_spec('toolkit')}'\n"
    host.write(f"{DRIVER_ROOT}/usr/bin/nvidia-ctk", toolkit, mode=0o755)
    assert host.migctl("acquire 1g.24gb+gfx --name draw")["warnings"] == []
    assert host.out(container("echo $ORIGIN /dev/dri/*", devices=["draw"])) == "toolkit /dev/dri/renderD128"

    host.write("/etc/cdi/nvidia.yaml", nvidia_spec("etc"))
    eventually(lambda: "ORIGIN=etc" in host.read("/run/cdi/migd-infer.json"), "it follows")

    # A unit that starts right after NVIDIA's refresh finds the device in line with it, however slow the daemon is.
    host.write("/opt/nvidia.yaml", nvidia_spec("refresh"))
    refresh = "sh -c 'systemctl kill -s STOP migd && cp /opt/nvidia.yaml /run/cdi'"
    host.stand_in("nvidia-cdi-refresh.service", command=refresh, service="Type=oneshot", start=False)
    look = "sh -c 'cp /run/cdi/migd-infer.json /run/seen; systemctl kill -s CONT migd'"
    host.stand_in("podman-restart.service", command=look, service="Type=oneshot", start=False)
    host.run(f"systemctl enable nvidia-cdi-refresh podman-restart && rm -r {DRIVER_ROOT}/dev/nvidia-caps")
    host.reboot()
    assert "ORIGIN=refresh" in host.read("/run/seen")
    assert_contained("refresh")

    host.run("migctl release infer && migctl release draw")
    assert "nvidia.com/migd=infer" in host.run(container("true"), check=False).stderr
    site.assert_empty()


def test_a_lease_lasts_as_long_as_its_owners_idle_containers_and_processes(pool):
    site = container_site(pool, "H100-80GB")
    host, (owner, other) = site.host, USERS[:2]

    def pretend(lease, user):
        """A process with a lease's variables, and with its device's mount in namespaces that `user` has made."""
        spec = json.loads(host.read(f"/run/cdi/migd-{lease['name']}.json"))
        mark = spec["devices"][0]["containerEdits"]["mounts"][0]["containerPath"]
        mount = f"mount -t tmpfs tmpfs /run && mkdir -p {mark} && mount -t tmpfs tmpfs {mark}"
        variables = f"$(cat /run/migd/leases/{lease['name']}.env)" if user == other else ""
        return start(host, f"exec env {variables} unshare -Urm sh -c '{mount} && echo $$ && exec sleep infinity'", user)

    # One container has two devices, runs as a stranger, and has dropped its variables.
    infer, _ = (host.migctl(f"acquire 3g --name {name}", user=owner) for name in ("infer", "second"))
    assert "is not yours" in host.run("migctl exec infer -- true", user=other, check=False).stderr
    pretend(infer, other)
    start(host, container("echo up; exec env -i sleep 1000", "--name idle --user 1234", ["infer", "second"]))
    for name in ("infer", "second"):
        assert "(sleep" in host.migctl(f"release {name}", code=3, user=owner)["error"]["message"]
    assert site.states() == ["overdue"] * 2 and "sleep" in host.out("migctl leases")
    host.migctl("acquire 3g", code=3, user=other)
    assert host.run("migctl exec infer -- true", user=owner, check=False).returncode == 125
    host.run(f"{PODMAN} kill idle")
    site.assert_empty()

    # The owner's own namespaces count, as those of a rootless container do.
    rootless = pretend(host.migctl("acquire 3g --name own", user=owner), owner)
    assert f"PID {rootless} " in host.migctl("release own", code=3, user=owner)["error"]["message"]
    host.run(f"kill {rootless}")
    site.assert_empty()

    # An open node holds it too. No driver is behind a simulated one, so only its path can be opened.
    node = min(site.nodes_of(host.migctl("acquire 3g --name open", user=owner)["uuid"]))
    keep_open = ["python3", "-IS", "-uc", KEEP_OPEN, f"{CAPS}/{node}"]
    start(host, keep_open, other)
    opener = start(host, keep_open, owner)
    assert f"PID {opener} " in host.migctl("release open", code=3, user=owner)["error"]["message"]
    host.run(f"kill {opener}")
    site.assert_empty()

    # A launcher forks again and again, and the last of its descendants holds the lease across a restart of the daemon.
    host.write("/opt/launch", LAUNCHER)
    worker = start(host, "migctl run 7g -- sh /opt/launch 30", owner)
    assert host.migctl(f"extend {site.leases()[0]['id']} 8h", user=owner)["expires_usec"]
    host.run("systemctl restart migd")
    eventually(lambda: f"PID {worker} " in (site.leases()[0]["problem"] or ""), "the worker is named")
    host.run(f"kill {worker}")
    site.assert_empty()

    # The process that rootless podman leaves behind, which has this variable, holds nothing.
    host.run("migctl run 1g -- sh -c '_PODMAN_PAUSE=1 sleep infinity >/dev/null 2>&1 &'", user=owner)
    site.assert_empty()

    # Neither a shell that has read the variables nor the migctl that it starts holds a lease. Nor does a setuid
    # program that waits for migctl, as sudo does.
    host.run("install -m 4755 /usr/bin/timeout /opt/setuid")
    host.migctl("acquire 1g --name shell", user=owner)
    host.run(
        'eval "$(migctl env shell)" && printenv MIGD_LEASE && /opt/setuid 60 migctl release shell && true', user=owner
    )
    site.assert_empty()


LAYOUT = """version: v1
mig-configs:
  serve:
    - devices: [0]
      mig-enabled: true
      mig-instances:
        - {profile: 3g, name: chat}
        - {profile: 2g, name: asr, units: [model]}
    - {devices: [1], mig-enabled: false, name: large}
"""


def test_a_named_instance_is_held_by_its_idle_commands_and_containers(pool):
    host = container_site(pool, "2xH100-80GB").host

    def holders():
        return {row["name"]: [user["command"] for user in row["users"]] for row in host.migctl("top")["instances"]}

    # A unit that the job is starting finds its own instance and another, as a user who is not root.
    service = f"Type=exec\nUser={USERS[0]}\nExecStartPre=migctl exec chat -- true"
    host.stand_in("model.service", command="migctl exec asr -- sleep infinity", service=service, start=False)
    host.run("systemctl enable model")
    host.write("/etc/migd/layouts.d/serve.yaml", LAYOUT)
    assert any("gets no driver libraries" in warning for warning in host.migctl("apply serve")["warnings"])
    host.write("/etc/cdi/nvidia.yaml", nvidia_spec("etc"))
    eventually(lambda: "ORIGIN=etc" in host.read("/run/cdi/migd.instance.chat.json"), "it follows")

    earlier = host.out("migctl env chat")
    command = start(host, "migctl exec chat -- sh -c 'nohup sleep infinity >/dev/null & echo $!'", USERS[1])
    start(host, container("echo up; exec env -i tail -f /dev/null", "--name idle --user 1234", ["chat", "large"]))
    expected = {"chat": ["sleep", "tail"], "asr": ["sleep"], "large": ["tail"]}
    eventually(lambda: holders() == expected, "top names the holders")
    assert f"PID {command} " in host.migctl("resize chat 2g", code=3)["error"]["message"]
    assert "(tail" in host.migctl("apply all-1g --gpu 1", code=3)["error"]["message"]
    host.migctl("resize asr 1g")
    assert host.active("model") and host.show("model", "NRestarts") == "0"

    host.run(f"kill {command} && {PODMAN} kill idle")
    eventually(lambda: holders()["chat"] == [], "they have gone")
    host.run('eval "$(migctl env chat)" && migctl resize chat 2g && true')
    assert host.out("migctl env chat") != earlier
    start(host, f"{earlier}\nexec sh -c 'echo up; exec sleep infinity'")
    host.migctl("resize chat 3g")


@pytest.mark.slow
def test_no_exit_or_exec_during_the_search_ends_a_lease(pool):
    site = container_site(pool, "H100-80GB")
    site.host.write("/opt/launch", LAUNCHER)
    for forks in [30, 100, 300] * 20:
        worker = start(site.host, f"migctl run 7g -- sh /opt/launch {forks}", USERS[0])
        assert site.leases()
        site.host.run(f"kill {worker}")
        eventually(lambda: not site.leases(), "the lease has ended")
