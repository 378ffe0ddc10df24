"""The device filter on a kernel's own root cgroup, under real podman, with cgroup v2 and v1."""

import re

import pytest

from testhost import eventually

OWNER, OTHER = "tester", "other"
LAB = """mig-configs:
  lab:
    - {devices: [0], mig-enabled: true, on-demand: true, mig-devices: {3g.40gb: 1}}
"""
CONTAINERS_CONF = '[containers]\nkeyring = false\ndefault_ulimits = []\n[engine]\nevents_logger = "none"\n'
# Prints the minor of each node that it can open, and fails if anything but a device filter refuses one.
OPENABLE = """for node in ${1:-/dev/nvidia-caps}/nvidia-cap*; do
    case $(sh -c ": <$node" 2>&1) in '') echo ${node##*cap};; *'not permitted') ;; *) ls -l $node >&2; exit 1;; esac
done"""
CGROUP_V1 = ["systemd.unified_cgroup_hierarchy=0", "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1"]


def start(guests, kernel_words=()):
    guest = guests("H100-80GB")
    guest.kernel_words += kernel_words
    guest.write("/etc/migd/layouts.d/lab.yaml", LAB)
    guest.write("/etc/containers/containers.conf", CONTAINERS_CONF)
    guest.boot()
    guest.run(f"useradd -m {OTHER}")
    for user in "root", OWNER, OTHER:
        guest.run("mkdir -p ~/image/bin && cd ~/image/bin && cp /bin/busybox . && ./busybox --install .", user=user)
    guest.migctl("apply lab")
    return guest


@pytest.fixture(scope="module")
def guest(guests):
    guest = start(guests)
    guest.migctl("acquire 2g --name nb", user=OWNER)
    guest.migctl("acquire 1g --name theirs", user=OTHER)
    return guest


def minors(guest, profile):
    instances = guest.migctl("status")["gpus"][0]["mig"]["instances"]
    (instance,) = [it for it in instances if it["profile"].startswith(profile)]
    return {str(part["cap_minor"]) for part in (instance, *instance["compute"])}


def openable(guest, user, folder=""):
    return set(guest.out(["sh", "-c", OPENABLE, "sh", folder], user=user).split())


def podman(user, options, script=OPENABLE, runtime="crun"):
    home = "/root" if user == "root" else f"/home/{user}"
    words = f"podman --storage-driver=vfs --runtime={runtime} run --rm --network=none {options} --rootfs {home}/image"
    return [*words.split(), "sh", "-c", script]


def in_container(guest, user, options, runtime="crun"):
    """What a container that `user` starts can open."""
    return set(guest.out(podman(user, options, runtime=runtime), user=user).split())


def test_another_user_cannot_open_a_lease_or_a_copy_of_its_nodes_even_while_the_daemon_is_down(guest):
    fixed, own, theirs = (minors(guest, profile) for profile in ("3g", "2g", "1g"))
    guest.run("cp -a /dev/nvidia-caps /srv/copy")
    (finding,) = [it for it in guest.migctl("doctor", code=None)["findings"] if it["check"] == "privacy"]
    assert finding["severity"] == "ok"

    guest.run("systemctl stop migd && systemctl daemon-reexec")
    # NVIDIA's program sets each node's mode anew.
    guest.run("find /proc/driver/nvidia/capabilities/gpu* -name access -exec nvidia-modprobe -f {} ';'")

    for folder in "/dev/nvidia-caps", "/srv/copy":
        assert openable(guest, OWNER, folder) == fixed | own
        assert openable(guest, OTHER, folder) == fixed | theirs
        assert openable(guest, "root", folder) == fixed | own | theirs
    assert in_container(guest, "root", "--user 1234 --device nvidia.com/migd=nb") == own
    guest.run("systemctl start migd && migctl wait")


def test_only_the_owners_rootless_containers_open_a_lease_whatever_user_they_run_as(guest):
    own = minors(guest, "2g")
    assert in_container(guest, OWNER, "--device nvidia.com/migd=nb") == own
    assert in_container(guest, OWNER, "--user 1234 --device nvidia.com/migd=nb") == own
    assert in_container(guest, OTHER, "--device nvidia.com/migd=nb") == set()
    assert in_container(guest, OTHER, "--user 1234 --device nvidia.com/migd=nb") == set()


@pytest.mark.parametrize("runtime", ["crun", "runc"])
def test_a_container_of_roots_opens_the_lease_whose_cdi_device_it_has_and_no_other(guest, runtime):
    fixed, own = minors(guest, "3g"), minors(guest, "2g")
    beside = " ".join(f"--device /dev/nvidia-caps/nvidia-cap{minor}" for minor in fixed | minors(guest, "1g"))
    options = f"--user 1234 --device nvidia.com/migd=nb {beside}"
    assert in_container(guest, "root", options, runtime) == fixed | own


def test_a_container_with_no_cgroup_of_its_own_starts_and_admits_nobody(guest):
    assert in_container(guest, "root", "--user 1234 --cgroups=disabled --device nvidia.com/migd=nb") == set()
    assert openable(guest, "daemon") == minors(guest, "3g")


def test_the_filter_follows_a_new_major_number_and_is_back_after_a_reboot(guest):
    def caps_major():
        return re.search(r"(\d+) nvidia-caps", guest.read("/proc/devices"))[1]

    def assert_private():
        eventually(lambda: [it["state"] for it in guest.migctl("leases")["leases"]] == ["active"] * 2, "both are back")
        assert openable(guest, OWNER) == minors(guest, "3g") | minors(guest, "2g")

    major, jobs = caps_major(), len(guest.migctl("history")["jobs"])
    guest.run("rmmod nvidia && modprobe uio && modprobe nvidia")
    eventually(lambda: len(guest.migctl("history")["jobs"]) > jobs, "the layout is back")
    assert caps_major() != major
    assert_private()
    guest.reboot()
    assert_private()


def test_with_cgroup_v1_alone_a_lease_is_refused_until_cgroup2_is_mounted(guests):
    guest = start(guests, [*CGROUP_V1, "systemd.legacy_systemd_cgroup_controller=1"])
    assert "cgroup2" not in guest.read("/proc/mounts")
    refusal = guest.migctl("acquire 2g --name nb", code=7, user=OWNER)["error"]["message"]
    line = re.search("add `(.*)` to /etc/fstab", refusal)[1]

    guest.run(f"echo '{line}' >>/etc/fstab && mount -a")

    guest.migctl("acquire 2g --name nb", user=OWNER)
    fixed, own = minors(guest, "3g"), minors(guest, "2g")
    assert (openable(guest, OWNER), openable(guest, OTHER)) == (fixed | own, fixed)
    # With cgroup v1, crun wants a cpuset hierarchy, which this guest lacks.
    assert in_container(guest, "root", "--user 1000 --device nvidia.com/migd=nb", "runc") == own
    assert in_container(guest, "root", "--user 1234 --device nvidia.com/migd=nb", "runc") == set()
    guest.reboot()
    assert (openable(guest, OWNER), openable(guest, OTHER)) == (fixed | own, fixed)


def test_cgroup_v1_beside_v2_needs_no_step(guests):
    guest = start(guests, CGROUP_V1)
    assert "/sys/fs/cgroup/unified cgroup2" in guest.read("/proc/mounts")
    guest.migctl("acquire 2g --name nb", user=OWNER)
    fixed, own = minors(guest, "3g"), minors(guest, "2g")
    assert (openable(guest, OWNER), openable(guest, OTHER)) == (fixed | own, fixed)
    assert in_container(guest, "root", "--user 1234 --device nvidia.com/migd=nb", "runc") == own
