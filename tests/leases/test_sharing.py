"""Several users on one host: privacy, quotas, the queue, and who may do what."""

import re
import time

from pool_host import MANAGER, USERS
from testhost import checked, eventually

METRICS = "/var/lib/collector/migd.prom"


def test_eight_users_share_two_gpus_and_each_can_open_only_their_own(pool):
    site = pool(settings=f'[leases]\nmax-slices-per-user = 2\n[publish]\nmetrics-file = "{METRICS}"')
    host = site.host
    host.stand_in("nvidia-dcgm.service")
    began = time.monotonic()
    runs = [site.start("2g" if number < 4 else "10gb", user) for number, user in enumerate(USERS)]
    uuids = [site.granted(run)[1] for run in runs]

    assert {(lease["user"], lease["uuid"]) for lease in site.leases()} == set(zip(USERS, uuids, strict=True))
    assert len(set(uuids)) == 8 and len(site.nodes()) == 16
    for user, uuid in zip(USERS, uuids, strict=True):
        assert site.openable(user) == site.nodes_of(uuid)
    assert site.openable("tester") == set()

    over = host.run("migctl run 1g -- true", user=USERS[0], check=False)
    assert over.returncode == 125 and "over the quota" in over.stderr
    assert (
        "user7 holds 1, and with 2g would hold 3"
        in host.migctl("acquire 2g", code=3, user=USERS[7])["error"]["message"]
    )
    host.run("migctl run 1g -- true", user=USERS[7])

    sample = f'user="{USERS[3]}",state="active"}} 1'
    checked(["promtool", "check", "metrics"], input=eventually(lambda: metrics_with(host, sample), "it is published"))
    assert [site.end(run) for run in runs] == [0] * 8
    site.assert_empty()
    assert host.events(since=began) == [] and len(host.migctl("history")["jobs"]) == 1
    entries = host.journal(f"MIGD_USER={USERS[3]}")
    assert [entry["MESSAGE_ID"][-2:] for entry in entries] == ["10", "11"]

    # An idle pool shows its room, also where a lease has left MIG off.
    host.run("migctl run gpu -- true")
    site.assert_empty()

    def room():
        text = host.read(METRICS)
        modes = re.findall(r"migd_gpu_mig_enabled{.*} (\d)", text)
        return re.findall(r'migd_instances_room{.*"1g.10gb"} (\d)', text), sorted(modes)

    eventually(lambda: room() == (["7", "7"], ["0", "1"]), "the room is published")


def metrics_with(host, text):
    found = host.out(f"cat {METRICS}", check=False)
    return text in found and found + "\n"


def test_a_whole_gpu_is_served_while_small_requests_keep_arriving(pool):
    site = pool()
    small = [site.start("1g", USERS[number % 4]) for number in range(14)]
    for run in small:
        site.granted(run)
    leaving = site.start("3g --wait 10m", USERS[5])
    assert "number 1 in the queue" in leaving.stderr.readline()
    whole = site.start("7g --wait 10m", USERS[6])
    assert "number 2 in the queue" in whole.stderr.readline()

    site.host.run(f"kill -INT {site.waiting()[0]['pid']}")
    assert site.end(leaving) == 130 and "number 1 in the queue" in whole.stderr.readline()

    # Each small one that ends is followed by another, so no GPU would ever fall empty by itself. Eight overtake.
    for _ in range(14 + 8):
        if any(lease["user"] == USERS[6] for lease in site.leases()):
            break
        small.append(site.start("1g --wait 10m", USERS[4]))
        assert site.end(small.pop(0)) == 0
    site.granted(whole)
    assert ["7g.80gb"] in site.host.instances()

    assert site.end(whole) == 0
    for run in small:
        run.stdin.close()
        run.stdin = None
    assert {site.end(run) for run in small} == {0}
    site.assert_empty()


def test_the_bus_members_follow_polkit_and_announce_each_change(pool):
    site = pool("H100-80GB", settings='[leases]\nmax-time = "1h"')
    host, (owner, other) = site.host, USERS[:2]
    monitor = host.spawn("busctl monitor --match member=LeasesChanged 2>&1")
    monitor.stdout.readline()

    lease = site.call("Acquire 'sa{sv}' 20gb 2 name s infer for s 30m", owner)
    assert (lease["profile"], lease["user"], lease["pid"]) == ("1g.20gb", owner, None)
    assert any("Member=LeasesChanged" in line for line in monitor.stdout)
    assert site.call("ListLeases", other) == host.migctl("leases", user=other) and site.leases() == [lease]
    assert host.migctl("acquire 20gb --name infer", user=owner)["id"] == lease["id"]
    assert "choose another" in host.migctl("acquire 20gb --name infer", code=3, user=other)["error"]["message"]
    assert "max-time" in host.migctl("acquire 1g --for 2h", code=2, user=other)["error"]["message"]
    assert "is not yours" in host.migctl("release infer", code=7, user=other)["error"]["message"]

    # busctl is the process that the bus reports, so this lease ends with the call.
    assert site.call("Acquire 'sa{sv}' 1g 1 bind b true", other)["pid"]
    host.migctl("acquire 1g --for 1s", user=other)
    eventually(lambda: host.instances() == [["1g.20gb"]], "the two short leases have ended")

    host.set_polkit_rule(f'if (subject.user == "{other}") return action.id == "org.nvidia.mig1.apply" ? "yes" : "no";')
    assert host.run("migctl run 1g -- true", user=other, check=False).returncode == 125
    host.run(f"busctl call {MANAGER} Release s infer", user=other)
    site.assert_empty()


def test_a_request_that_cannot_work_is_told_what_would(pool):
    host = pool("H100-80GB").host

    def refusal(arguments, user="tester"):
        return host.migctl(f"acquire {arguments}", code=2, user=user)["error"]["message"]

    assert "63 letters, digits" in refusal("1g --name ../infer")
    assert "3g.40gb" in refusal("3g.20gb")
    assert "its largest is 7g.80gb" in refusal("200gb")
    assert "gpu:1" in refusal("gpu:2")
    assert "that `id` knows" in refusal("1g --user nobody-here", "root")
    for option in "--for soon", "--for 0s", "--wait 1h30", "--wait never":
        assert re.search(r"such as \w*\d[smhd]", refusal(f"1g {option}")), option
    host.configure('[leases.users.testr]\nmax-time = "none"\n[leases.users.tester]\nmax-time = "none"')
    (finding,) = [it for it in host.migctl("doctor", code=None)["findings"] if it["check"] == "lease-users"]
    assert "testr" in finding["message"]
    host.migctl("apply all-enabled")
    assert "migctl apply all-on-demand" in refusal("1g")


def test_with_56_leases_the_daemon_sleeps_and_holds_no_gpu(pool):
    site = pool("8xH100-80GB")
    host = site.host
    script = (
        "for n in $(seq 28); do migctl run 1g -- sleep infinity & migctl acquire 1g --name n$n --for 1h; done; wait"
    )
    host.run(["systemd-run", "--uid=tester", "sh", "-c", script])
    eventually(lambda: [lease["state"] for lease in site.leases()] == ["active"] * 56, "all are held")
    pid = host.show("migd.service", "MainPID")

    def wakeups():
        return sum(map(int, re.findall(r"\svoluntary_ctxt_switches:\s+(\d+)", host.read(f"/proc/{pid}/status"))))

    def sessions():
        return host.machine()["counters"]["sessions"]

    def is_quiet():
        before = wakeups(), sessions()
        time.sleep(3)  # The span that is measured. The watchdog's ping falls in one span of ten.
        return (wakeups(), sessions()) == before

    eventually(is_quiet, "the daemon has slept for three seconds on end")
    assert host.machine()["sessions"] == []
    assert host.out("cat /sys/fs/cgroup/system.slice/migd.service/cgroup.procs") == pid
    assert not re.search("nvidia|nvml", host.out(f"cat /proc/{pid}/maps; readlink /proc/{pid}/fd/*"))
