"""An upgrade from the packages of an earlier release, which is built from this repository's history."""

import os

import pytest

from built import build
from testhost import DEADLINE, DRIVER_ROOT, PROJECT, checked, eventually

pytestmark = pytest.mark.upgrade
USERS = [f"user{number}" for number in range(6)]


@pytest.fixture(scope="session")
def two_releases(tmp_path_factory):
    """A layer with the earlier release as revision 1 of the packages, and this tree as revision 2."""
    commit = checked(["git", "-C", PROJECT, "rev-parse", os.environ["MIGD_UPGRADE_FROM"]]).strip()
    source = PROJECT / "target/releases" / commit
    source.mkdir(parents=True, exist_ok=True)
    checked(["sh", "-c", 'git archive "$0" | tar -C "$1" -x', commit, source], cwd=PROJECT)
    checked(["cargo", "build", "--locked", "--bins", "--target-dir=target"], cwd=source)
    layer = tmp_path_factory.mktemp("releases")
    out = layer / "srv/packages"
    out.mkdir(parents=True)
    checked([source / "packaging/build", "--quick", "--bin", source / "target/debug", "--out", out, "deb", "rpm"])
    build(out, "--release", "2", "deb", "rpm")
    return layer


def test_an_upgrade_loses_neither_a_lease_nor_a_place_in_the_queue(hosts, two_releases, manager):
    host = hosts("H100-80GB", migd=False, driver_root=True, boot=False)
    host.layers.append(two_releases)
    host.boot()
    host.sim("caps")
    manager.install(host)
    host.run(f"for user in {' '.join(USERS)}; do useradd $user; done; migctl apply all-on-demand")

    def listed(part, *keys):
        return [[row[key] for key in keys] for row in host.migctl("leases")[part]]

    def everything():
        leases = listed("leases", "id", "name", "user", "pid", "uuid", "state", "expires_usec")
        return leases, listed("waiting", "user", "pid", "profile"), host.changes()

    def readable(user):
        return host.out(f"find {DRIVER_ROOT}/dev/nvidia-caps -type c -readable", user=user).split()

    host.migctl("acquire 3g --name infer --for 8h", user=USERS[0])
    job = host.spawn("exec migctl run 4g -- sh -c 'echo $$; exec sleep infinity'", USERS[1])
    pid, waiters = job.stdout.readline(), []
    for user in reversed(USERS[2:]):
        waiters.append(host.spawn("exec migctl run 4g --wait 1h -- sh -c 'id -un >>/dev/shm/served'", user))
        assert f"number {len(waiters)} in the queue" in waiters[-1].stderr.readline()
    host.write("/dev/shm/served", "", mode=0o666)
    before, daemon, nodes = everything(), host.show("migd", "MainPID"), [readable(user) for user in USERS]

    manager.install(host, release=2)

    assert host.show("migd", "MainPID") != daemon and host.migctl("wait")["state"] == "ready"
    assert everything() == before
    eventually(lambda: [readable(user) for user in USERS] == nodes, "each owner can open only their own nodes")
    host.run(f"kill {pid}")
    assert [waiter.wait(DEADLINE) for waiter in waiters] == [0] * 4
    assert host.read("/dev/shm/served").split() == USERS[:1:-1]

    host.run(f"rm -r {DRIVER_ROOT}/dev/nvidia-caps")
    host.reboot()
    assert listed("leases", "id", "name", "state") == [[before[0][0][0], "infer", "active"]]
    assert {row["user"] for row in host.migctl("usage")["users"]} == set(USERS)
