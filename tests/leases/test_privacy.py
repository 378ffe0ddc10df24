"""The device filter, which here binds only the test host's own cgroups. tests/guest has it under containers."""

from pool_host import CAPS, USERS
from testhost import DEADLINE, DRIVER_ROOT, checked, eventually

OWNER, OTHER = USERS[:2]
LAB = """mig-configs:
  lab:
    - {devices: [0], mig-enabled: true, on-demand: true, mig-devices: {3g.40gb: 1}}
"""
# What `nvidia-smi mig -dci` does.
DESTROY_COMPUTE = f"""import ctypes, sys
nvml = ctypes.CDLL("{DRIVER_ROOT}/usr/lib/libnvidia-ml.so.1")
gpu, gi, ci = (ctypes.c_void_p() for _ in range(3))
assert not nvml.nvmlInit_v2() and not nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu))
assert not nvml.nvmlDeviceGetGpuInstanceById(gpu, int(sys.argv[1]), ctypes.byref(gi))
assert not nvml.nvmlGpuInstanceGetComputeInstanceById(gi, 0, ctypes.byref(ci))
assert not nvml.nvmlComputeInstanceDestroy(ci)
"""


def findings(host, check):
    return [it for it in host.migctl("doctor", code=None)["findings"] if it["check"] == check]


def privacy(host):
    (finding,) = findings(host, "privacy")
    return finding["severity"], finding["message"]


def test_a_lease_opens_to_its_owner_and_to_nvidias_services_and_a_fixed_instance_to_all(pool):
    site = pool("H100-80GB")
    host = site.host
    host.write("/etc/migd/layouts.d/lab.yaml", LAB)
    host.migctl("apply lab")
    fixed = site.nodes()
    assert len(fixed) == 2 and site.openable(OTHER) == fixed

    host.write("/etc/subuid", f"{OWNER}:5000:1\n{OTHER}:5001:1\n")
    host.run("useradd -u 5000 inner && useradd -u 5001 beyond && useradd nvidia-fan && useradd -r nvidia-dcgm")
    leased = site.nodes_of(host.migctl("acquire 2g --name nb", user=OWNER)["uuid"])

    def assert_private():
        for user in OWNER, "inner", "nvidia-dcgm":
            assert site.openable(user) == fixed | leased, user
        for user in OTHER, "beyond", "nvidia-fan":
            assert site.openable(user) == fixed, user

    assert_private()
    # NVIDIA's refresh runs as root without the right to override file modes.
    node = f"{CAPS}/{min(leased)}"
    assert "No such device" in host.run(f"setpriv --bounding-set=-all cat {node}", check=False).stderr
    # Outside the test host, the same device is open to a stranger.
    checked(["setpriv", "--reuid=65534", "test", "-r", f"{host.disk}{node}"])
    host.run("systemctl stop migd")
    assert_private()
    host.run("systemctl start migd && migctl wait")

    # The next lease has the same minors.
    host.migctl("release nb", user=OWNER)
    assert site.openable(OWNER) == fixed
    assert site.nodes_of(host.migctl("acquire 2g --name nb", user=OTHER)["uuid"]) == leased
    assert (site.openable(OWNER), site.openable(OTHER)) == (fixed, fixed | leased)

    # The filter goes with the last pool.
    host.run("migctl release nb && migctl apply all-1g.10gb")
    assert site.openable(OWNER) == site.nodes() >= fixed | leased


def test_a_node_that_nvidias_tools_make_during_a_grant_is_never_open_and_outlives_the_compute_instance(pool):
    site = pool("H100-80GB")
    host = site.host
    host.sim("fault create-ci pause after=true")
    acquire = host.spawn("exec migctl acquire 3g --name nb", user=OWNER)
    host.sim(f"wait-paused {DEADLINE}")
    host.run(f"{DRIVER_ROOT}/usr/bin/nvidia-smi -L")
    nodes = site.nodes()
    assert len(nodes) == 2 and site.openable(OTHER) == set()
    host.sim("release")
    assert acquire.wait(DEADLINE) == 0
    assert (site.openable(OWNER), site.openable(OTHER)) == (nodes, set())

    (instance,) = host.migctl("status")["gpus"][0]["mig"]["instances"]
    host.run(["python3", "-c", DESTROY_COMPUTE, instance["id"]])
    host.run("systemctl reload migd")
    host.migctl("status", code=None)
    assert site.nodes() == nodes and site.openable(OTHER) == set()


def test_a_pools_gpu_is_closed_only_while_its_mig_is_off(pool):
    host = pool().host
    host.migctl("apply all-disabled --gpu 1")
    pooled, plain = (f"/opt/nvidia{gpu['minor']}" for gpu in host.machine()["gpus"])
    host.run(f"for node in {pooled} {plain}; do mknod -m 666 $node c 195 ${{node#*nvidia}}; done")

    def readable():
        """It opens nothing, since that major may be a real driver's."""
        return set(host.out(f"find {pooled} {plain} -readable", user=OTHER).split())

    assert readable() == {pooled, plain}
    host.sim("mode 0 off")
    host.run("systemctl restart migd")
    eventually(lambda: readable() == {plain}, "the pool's GPU is closed")
    assert privacy(host)[0] == "ok"


def test_a_lease_with_an_earlier_releases_file_modes_is_taken_over(pool):
    site = pool("H100-80GB")
    host = site.host
    nodes = site.nodes_of(host.migctl("acquire 3g --name nb", user=OWNER)["uuid"])
    access = f"$(find {DRIVER_ROOT}/proc/driver/nvidia/capabilities -path '*/gi*' -name access)"
    host.run("systemctl stop migd && migd --remove-filter")
    host.run(f"chown {OWNER} {CAPS}/* && chmod 400 {CAPS}/* && echo 'DeviceFileModify: 0' | tee {access}")

    host.run("systemctl start migd")

    eventually(lambda: host.out(f"stat -c %U:%a {CAPS}/*").split() == ["root:444"] * 2, "the nodes are root's")
    assert host.out(f"cat {access}").count("DeviceFileModify: 1") == 2
    assert (site.openable(OWNER), site.openable(OTHER)) == (nodes, set())


def test_doctor_tests_the_filter_and_a_host_without_one_grants_only_what_the_settings_allow(pool):
    site = pool("H100-80GB")
    host = site.host
    nodes = site.nodes_of(host.migctl("acquire 3g --name nb", user=OWNER)["uuid"])
    assert privacy(host)[0] == "ok"
    assert "only root" in host.run("migd --remove-filter", user=OWNER, check=False).stderr

    host.run("migd --remove-filter")
    assert site.openable(OTHER) == nodes
    assert privacy(host) == ("error", "no device filter is in force, so every user can open every lease")
    host.run("systemctl restart migd")
    eventually(lambda: site.openable(OTHER) == set(), "doctor's advice has worked")

    host.run("migctl release nb && migctl apply all-enabled")
    host.write("/etc/systemd/system/migd.service.d/no-bpf.conf", "[Service]\nSystemCallFilter=~bpf\n")
    host.run("systemctl daemon-reload && systemctl restart migd && migctl apply all-on-demand")
    refused = host.run("migctl run 1g -- true", user=OWNER, check=False)
    assert refused.returncode == 125 and "bpf system call" in refused.stderr and "private = false" in refused.stderr
    assert privacy(host)[0] == "error" and host.instances() == [[]]

    host.configure("[leases]\nprivate = false")
    assert site.openable(OTHER) >= site.nodes_of(host.migctl("acquire 3g --name nb", user=OWNER)["uuid"])
    assert privacy(host)[0] == "ok"

    assert findings(host, "polkit") == []
    host.run("rm /usr/share/dbus-1/system-services/*PolicyKit1* && systemctl reload dbus && systemctl stop polkit")
    assert "only root can take a lease" in findings(host, "polkit")[0]["message"]
