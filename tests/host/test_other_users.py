"""Users who may only read can neither hurt a job nor learn more than the kernel would tell them."""

import json
from collections import Counter

from host_checks import (
    HALVES,
    MANAGER,
    allow,
    daemon_pid,
    gpu_user,
    history,
    memory_kib,
    message,
    outcome,
    paused_apply,
)

COLLECTOR = "/var/lib/collector"
METRICS = f"{COLLECTOR}/migd.prom"
ENTRY = "  - {devices: all, mig-enabled: true, mig-devices: {3g.40gb: 2}}\n"
PADDED = f"version: v1\nmig-configs:\n site:\n{ENTRY}" + "# padding\n" * 100_000


def test_calls_past_the_limits_are_refused_and_root_is_served(gpu_host):
    host = gpu_host(layout="all-1g.10gb")
    host.write("/opt/large.yaml", PADDED)
    assert host.migctl("plan -f /opt/large.yaml", user="tester")["changes"]

    opened = host.machine()["counters"]["sessions"]
    host.run("for n in 1 2 3 4 5; do migctl status && migctl --direct status || exit; done", user="tester")
    assert host.machine()["counters"]["sessions"] - opened < 5, "each read had a session of its own"

    apply = paused_apply(host, "-f /opt/large.yaml")
    refusal = host.migctl("plan -f /opt/large.yaml", code=3, user="tester")
    assert "a job is running and the document is large" in message(refusal)
    assert host.migctl("plan all-7g", user="tester")["changes"] and host.migctl("plan -f /opt/large.yaml")["changes"]

    # A call that waits for the job keeps its place, so the limit is reached however slowly these start.
    wait = f"busctl --timeout=600 call {MANAGER} Wait t 600000000 2>&1 | cut -c-60"
    crowd = host.spawn(f"for n in $(seq 252); do ({wait}) & done; wait", user="tester")
    assert "migd refuses this call" in crowd.stdout.readline()
    assert host.migctl("status", code=1)["state"] == "applying"
    assert host.run("setpriv --reuid=nobody migctl history", check=False).returncode == 0
    host.sim("release")
    assert outcome(apply)[0] == 0 and host.instances() == [HALVES] * 2
    answers = Counter("ready" in line for line in crowd.stdout)
    assert answers[True] >= 200, answers


def test_a_user_checks_more_layouts_than_a_burst_of_calls_holds(gpu_host):
    host = gpu_host("H100-80GB")
    host.write("/opt/many.yaml", "mig-configs:\n" + "".join(f" site-{n}:\n{ENTRY}" for n in range(400)))
    answer = host.migctl("plan --all -f /opt/many.yaml", user="tester")
    assert answer["valid"] and len(answer["layouts"]) == 400


def test_arguments_are_refused_before_they_take_many_times_their_size(gpu_host):
    host = gpu_host("H100-80GB")
    pid = daemon_pid(host)
    peak = memory_kib(host, pid, "VmHWM")
    for arguments, cause in [
        ("Plan 'sa{sv}' all-1g 1 document ay 150000 $(yes 1 | head -150000)", "of the wrong type"),
        ("Plan 'sa{sv}' all-1g 1 gpus as 150000 $(yes 1 | head -150000)", "at most 256 GPUs"),
        ("PlanEach 'asa{sv}' 150000 $(yes 1 | head -150000) 0", "at most 32 layouts"),
        ("Plan 'sa{sv}' all-1g 40000 $(seq -f '%g b true' 40000)", "unknown"),
    ]:
        assert cause in host.run(f"busctl call {MANAGER} {arguments}", user="tester", check=False).stderr
    assert memory_kib(host, pid, "VmHWM") - peak < 6 * 1024


def test_root_follows_no_link_and_opens_no_fifo_in_a_collectors_folder(gpu_host):
    host = gpu_host("H100-80GB", settings=f'[publish]\nmetrics-file = "{METRICS}"')
    host.write("/var/lib/private-file", "private\n", mode=0o600)
    host.run(f"mkdir -p {COLLECTOR}/own /var/lib/private-folder && chown -R tester {COLLECTOR}")
    layouts = iter(("all-3g", "all-7g") * 3)
    for name in ("migd.prom", ".migd.prom.new"):
        for plant in ("ln -s /var/lib/private-file", "mkfifo"):
            host.run(f"rm -f {COLLECTOR}/{name} && {plant} {COLLECTOR}/{name}", user="tester")
            layout = next(layouts)
            host.migctl(f"apply {layout}")
            assert host.out(f"stat -c %F {METRICS}") == "regular file" and f'"{layout}"' in host.read(METRICS)
    assert host.out("cat /var/lib/private-file; stat -c %a /var/lib/private-file").split() == ["private", "600"]

    host.configure(f'[publish]\nmetrics-file = "{COLLECTOR}/own/migd.prom"')
    host.run(f"rm -r {COLLECTOR}/own && ln -s /var/lib/private-folder {COLLECTOR}/own", user="tester")
    host.migctl(f"apply {next(layouts)}")
    assert host.out("ls -A /var/lib/private-folder") == ""
    assert any("own is a link that uid 1000" in entry["MESSAGE"] for entry in host.journal("-u", "migd.service"))


def test_under_hidepid_a_user_learns_only_of_its_own_processes(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    # The doctor goes by who has a GPU's node open.
    host.run("touch /dev/nvidia1")
    gpu_user(host, "secret.service", "0 at=0", service="StandardOutput=file:/dev/nvidia1")
    gpu_user(host, "own.service", "0 at=4", service="StandardOutput=file:/dev/nvidia1\nUser=tester")
    questions = ("status", "plan all-7g", "doctor")

    def told(user):
        answers = [json.dumps(host.migctl(question, code=None, user=user)) for question in questions]
        return {(("secret.service" in answer), ("own.service" in answer)) for answer in answers}

    assert told("tester") == {(True, True)}
    host.run("mount -o remount,hidepid=invisible /proc")
    assert told("tester") == {(False, True)} and told(None) == {(True, True)}
    host.migctl("apply all-7g", code=3)
    assert "secret.service" not in json.dumps(host.migctl("history", user="tester"))


def test_the_history_and_the_journal_name_the_user_behind_each_change(gpu_host):
    host = gpu_host("H100-80GB")
    allow(host, "apply", "reset-failed")
    for command in ("apply all-3g", "forget", "reset-failed"):
        host.migctl(command, user="tester")

    jobs = history(host)

    assert [job["kind"] for job in jobs] == ["apply", "forget", "reset-failed"]
    assert all(job["requested_by"].startswith("uid 1000 (tester") for job in jobs)
    edits = host.journal("MESSAGE_ID=8f3c5a0e6d1b4f27a9c4e2b7d0a61c07")
    assert len(edits) == 2 and all("(tester" in entry["MESSAGE"] for entry in edits)
