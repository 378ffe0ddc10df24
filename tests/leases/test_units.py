"""Leases for services and containers, across reboots."""

import json
import os
from pathlib import Path

from pool_host import USERS
from testhost import DRIVER_ROOT, eventually

PROGRAMS = Path(os.environ.get("MIGD_TOOLS", Path.home() / ".cache/migd-tools")) / "leases"
SERVE = """#!/usr/bin/python3 -IS
import os, signal, socket
ready = f"READY=1\\nSTATUS={os.environ['CUDA_VISIBLE_DEVICES']}".encode()
socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(ready, os.environ["NOTIFY_SOCKET"])
signal.pause()
"""
# Written as nvidia-ctk would. The test host has no /dev/nvidiactl, so /dev/null stands in.
NVIDIA_SPEC = """cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
- name: all
  containerEdits: {env: [WHOLE=1]}
containerEdits:
  deviceNodes: [{path: /dev/nvidiactl, hostPath: /dev/null}]
  mounts: [{hostPath: LIBRARY, containerPath: /usr/lib/libnvidia-ml.so.1, options: [ro, bind]}]
""".replace("LIBRARY", f"{DRIVER_ROOT}/usr/lib/libnvidia-ml.so.1")
# A test host has no overlay or network to offer, and may not load device filters.
PODMAN = "podman --storage-driver=vfs --network-backend=cni run --rm --network=none --cgroups=disabled"


def test_a_notify_service_runs_under_its_own_user_and_comes_back_after_a_reboot(pool):
    site = pool(layers=[PROGRAMS])
    host = site.host
    host.write("/opt/serve", SERVE, mode=0o755)
    accounts = {"infer.service": f"User={USERS[0]}", "batch.service": "DynamicUser=yes"}
    for unit, account in accounts.items():
        host.stand_in(unit, command="migctl run 2g --wait 1m -- /opt/serve", service=f"Type=notify\n{account}")

    def assert_served():
        leases = {lease["pid"]: lease for lease in site.leases()}
        held = [leases.pop(int(host.show(unit, "MainPID"))) for unit in accounts]
        assert [lease["user"] for lease in held] == [USERS[0], "batch"] and not leases
        assert [lease["uuid"] for lease in held] == [host.show(unit, "StatusText") for unit in accounts]
        assert all(host.active(unit) and host.show(unit, "NRestarts") == "0" for unit in accounts)
        assert site.openable(USERS[0]) == site.nodes_of(held[0]["uuid"])

    assert_served()
    # The dynamic users' socket gives no more rights than the bus, and is closed to everyone else.
    dynamic = "systemd-run -qP -p DynamicUser=yes migctl"
    assert "not authorized" in host.run(f"{dynamic} apply all-disabled", check=False).stderr
    assert "is not yours" in host.run(f"{dynamic} release 1", check=False).stderr
    host.migctl("--address /run/migd/dynamic-users.sock leases", code=7, user=USERS[1])
    host.run(f"rm -r {DRIVER_ROOT}/dev/nvidia-caps")
    host.reboot()
    assert_served()
    host.run(["systemctl", "stop", *accounts])
    site.assert_empty()


def test_podman_gives_a_container_its_named_lease_before_and_after_a_reboot(pool):
    site = pool(layers=[PROGRAMS])
    host = site.host
    host.write("/etc/containers/containers.conf", "[containers]\nkeyring = false\ndefault_ulimits = []\n")
    host.run("mkdir -p /opt/image/bin && cp /bin/busybox /opt/image/bin && busybox --install /opt/image/bin")
    host.run(f"for minor in 0 1; do mknod {DRIVER_ROOT}/dev/nvidia$minor c 61 $minor; done")
    host.migctl("acquire 1g --name other")
    lease = host.migctl("acquire 3g --name infer")

    def contained(script, **options):
        device = ["--device=nvidia.com/migd=infer", "--rootfs", "/opt/image"]
        return host.run([*PODMAN.split(), *device, "sh", "-c", script], **options)

    def assert_contained():
        (now,) = [each for each in site.leases() if each["name"] == "infer"]
        assert [now[key] for key in ("id", "address", "start")] == [lease[key] for key in ("id", "address", "start")]
        uuid, *nodes = contained("echo $CUDA_VISIBLE_DEVICES; ls /dev/nvidia-caps").stdout.split()
        assert (uuid, set(nodes)) == (now["uuid"], site.nodes_of(now["uuid"]))
        assert "No such device" in contained(f"cat /dev/nvidia-caps/{nodes[0]}", check=False).stderr
        assert f"CUDA_VISIBLE_DEVICES={uuid}" in host.read("/run/migd/leases/infer.env")

    assert_contained()
    host.write("/etc/cdi/nvidia.yaml", NVIDIA_SPEC)
    eventually(lambda: "mounts" in json.loads(host.read("/run/cdi/migd-infer.json"))["containerEdits"], "it follows")
    contained('test -s /usr/lib/libnvidia-ml.so.1 -a -c /dev/nvidiactl -a -z "$WHOLE"')

    # A unit behind the gate finds the device there as it starts.
    host.stand_in("podman-restart.service", command="cp /run/cdi/migd-infer.json /run/seen", service="Type=oneshot")
    host.run(f"rm -r {DRIVER_ROOT}/dev/nvidia-caps")
    host.reboot()
    assert host.read("/run/seen") == host.read("/run/cdi/migd-infer.json")
    assert_contained()

    host.run("migctl release infer && migctl release other")
    assert "nvidia.com/migd=infer" in contained("true", check=False).stderr
    site.assert_empty()
