"""What the daemon costs while it waits, and that it does not grow. `pytest -rP` shows the figures."""

import json
import re
import time
from collections import Counter

import pytest

from host_checks import MANAGER, announced_state, daemon_pid, history, memory_kib, state
from testhost import eventually

MIB = 1024
JOBS = 2000
# The history fills up, and the heap nears its high-water mark.
WARM_UP_JOBS = 600


def descriptors(host, pid):
    return host.out(f"readlink /proc/{pid}/fd/*", check=False).splitlines()


def cpu_seconds(host):
    """Of the whole unit, so that children that came and went count too."""
    return int(re.search(r"usage_usec (\d+)", host.read("/sys/fs/cgroup/system.slice/migd.service/cpu.stat"))[1]) / 1e6


def test_an_idle_daemon_uses_no_cpu_little_memory_and_no_gpu(gpu_host):
    """With a service in the metrics file, the daemon also listens to systemd."""
    host = gpu_host("8xA100-80GB", layout="all-1g.10gb", settings='[publish]\nmetrics-file = "/run/migd.prom"')
    host.stand_in("chat.service")
    instances = [{"profile": "1g.10gb", "name": "chat", "units": ["chat"]}] + [{"profile": "1g.10gb"}] * 6
    entry = {"devices": [0], "mig-enabled": True, "mig-instances": instances}
    host.migctl("apply -f -", input=json.dumps({"mig-configs": {"serve": [entry]}}))
    assert state(host) == announced_state(host) == "ready"
    host.run("systemctl stop chat")
    eventually(lambda: 'migd_service_up{name="chat",unit="chat.service"} 0' in host.read("/run/migd.prom"), "it shows")
    pid, sessions = daemon_pid(host), host.machine()["counters"]["sessions"]

    began, used = time.monotonic(), cpu_seconds(host)
    time.sleep(15)  # The span that is measured.
    share = (cpu_seconds(host) - used) / (time.monotonic() - began)

    # The resident size depends on the build, so the benchmark has that.
    anonymous = memory_kib(host, pid, "RssAnon")
    print(f"idle: {share:.4%} CPU, {anonymous} KiB of anonymous memory")
    assert share < 0.001 and anonymous <= 6 * MIB
    machine = host.machine()
    assert (machine["sessions"], machine["counters"]["sessions"]) == ([], sessions)
    assert host.out("cat /sys/fs/cgroup/system.slice/migd.service/cgroup.procs") == str(pid)
    assert not re.search("nvidia|nvml", host.read(f"/proc/{pid}/maps") + " ".join(descriptors(host, pid)))


@pytest.mark.long
@pytest.mark.slow
def test_2000_jobs_leave_no_memory_or_descriptors_behind(hosts):
    host = hosts("H100-80GB")
    host.run("systemctl service-log-level migd warning")
    pid = daemon_pid(host)

    def run_jobs(count):
        """Every tenth changes the GPU. The rest find nothing to do."""
        apply = f"busctl -q --timeout=120 call {MANAGER} Apply 'sa{{sv}}' $((n / 10 % 2 + 1))g 1 wait b true"
        host.run(f"for n in $(seq {count}); do {apply} || exit; done", timeout=1200)
        assert announced_state(host) == "ready"
        return memory_kib(host, pid, "RssAnon"), len(descriptors(host, pid))

    memory, open_files = run_jobs(WARM_UP_JOBS)
    later_memory, later_open_files = run_jobs(JOBS - WARM_UP_JOBS)

    print(f"anonymous memory: {memory} KiB after {WARM_UP_JOBS} jobs, {later_memory} KiB after {JOBS}")
    assert later_memory <= memory + MIB // 2 and later_open_files <= open_files
    assert [job["id"] for job in history(host)] == list(range(JOBS - 99, JOBS + 1))
    assert daemon_pid(host) == pid


def test_200_callers_get_one_job_and_the_rest_an_answer_while_it_runs(gpu_host):
    host = gpu_host()
    host.sim("fault create-gi pause")
    call = f"busctl --timeout=120 call {MANAGER}"
    crowd = f"""
        for n in $(seq 200); do
            (until [ -e /run/go ]; do flock -s /run/line true; done; exec {call} "$@" 2>&1 | cut -c-60) 9<&- &
        done
        touch /run/go; flock -u 9; wait
    """

    def all_at_once(*arguments):
        lined_up = f"rm -f /run/go; exec 9>/run/line; flock 9; {crowd}"
        return Counter(host.out(["sh", "-c", lined_up, "sh", *arguments], timeout=300).splitlines())

    answers = all_at_once("Apply", "sa{sv}", "all-3g.40gb", "0")
    assert answers.pop('o "/org/nvidia/Mig1/job/1"') == 1
    assert answers.total() == 199 and all("job" in answer for answer in answers), answers

    host.sim("wait-paused 120")
    answers = all_at_once("Status")
    assert answers.total() == 200 and all("applying" in answer for answer in answers), answers
    assert host.machine()["paused"]

    host.sim("release")
    assert host.migctl("wait")["state"] == "ready"
    assert [job["result"] for job in history(host)] == ["applied"]
