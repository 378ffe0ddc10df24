"""Whatever blocks a change is named, and never killed."""

import time

from host_checks import (
    HALVES,
    KUBELET,
    SEVENTHS,
    assert_clients_waited,
    assert_no_reboot,
    gpu_user,
    message,
    show_kernel_files,
    untouched,
)
from testhost import eventually
from ways_in import assert_all_say, refusals

# The simulator swaps minors in pairs.
NODE_OF_GPU_0 = "/dev/nvidia1"


def monitor(host, unit, kind):
    """A service that has GPU 0's node open, and that none of the driver's lists shows."""
    host.run(f"touch {NODE_OF_GPU_0}")
    host.write("/usr/local/bin/watch-gpu", f'#!/bin/sh\nexec simctl run 0 kind="$1" 7<{NODE_OF_GPU_0}\n', mode=0o755)
    host.stand_in(unit, command=f"watch-gpu {kind}", service="User=tester")
    pid = int(host.show(unit, "MainPID"))
    eventually(lambda: host.read(f"/proc/{pid}/comm") == "sleep\n", f"{unit} holds the GPU")
    return pid


def test_a_container_in_the_way_is_named_by_pid_command_unit_and_id(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    scope = f"docker-{'4f' * 32}.scope"
    host.spawn(f"systemd-run --scope --unit={scope} simctl run 1 at=4")
    (user,) = eventually(lambda: host.machine()["users"], "the container is on the GPU")
    eventually(lambda: host.read(f"/proc/{user['pid']}/comm") == "sleep\n", "its command runs")

    with untouched(host):
        (blocker,) = host.migctl("apply all-1g.10gb", code=3)["blockers"]

    named = {"pid": user["pid"], "command": "sleep", "unit": scope, "container": "4f" * 6, "gpu": 1}
    assert {key: blocker[key] for key in named} == named
    assert host.active(scope)


def test_a_clients_own_process_is_no_blocker_but_one_that_outlives_it_is(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    gpu_user(host, "nvidia-dcgm.service", "0 at=0")
    assert host.migctl("plan all-1g.10gb")["blockers"] == []

    host.stand_in("slurmd.service", command="sh -c 'simctl run 1 at=0 & exec sleep 1d'", service="KillMode=process")
    eventually(lambda: len(host.machine()["users"]) == 2, "the job step is on the GPU")
    with untouched(host):
        (blocker,) = host.migctl("apply all-1g.10gb", code=3)["blockers"]
    assert (blocker["unit"], blocker["gpu"]) == ("slurmd.service", 1)


def test_a_process_that_arrives_as_the_clients_stop_refuses_the_job(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.stand_in("slurmd.service", service="ExecStop=simctl busy 0 at=0")
    changes = host.changes()
    assert "PID 4000000" in message(host.migctl("apply all-1g.10gb", code=3))
    assert host.changes() == changes and host.active(KUBELET) and host.active("slurmd.service")


def test_nvidia_drm_is_named_with_its_remedy(gpu_host):
    host = gpu_host("A100-80GB nvidia-drm=true", settings='reboot = "never"', boot=False)
    show_kernel_files(host)
    host.boot()
    assert "modprobe -r nvidia_drm" in message(host.migctl("apply all-3g.40gb", code=5))
    assert host.machine()["gpus"][0]["pending"] and host.active(KUBELET)
    assert_no_reboot(host)


def test_a_monitor_blocks_a_mode_change_until_its_unit_is_listed(gpu_host):
    host = gpu_host(layout="all-enabled")
    pid = monitor(host, "nvidia-persistenced.service", "monitor")
    with untouched(host):
        refusal = message(host.migctl("apply all-disabled", code=3))
    assert f"PID {pid} (sleep, unit nvidia-persistenced.service) on GPU 0" in refusal

    host.configure('[clients]\nstop-for-mode = ["nvidia-persistenced.service"]')
    began = time.monotonic()
    host.migctl("apply all-disabled")
    assert host.placements() == [None, None]
    assert_clients_waited(host, began, "nvidia-persistenced.service")


def test_a_holder_that_no_list_shows_is_named_or_stopped(gpu_host):
    host = gpu_host("2xH100-80GB", layout="all-3g.40gb")
    pid = monitor(host, "own-dcgm.service", "subscriber")

    job = host.migctl("apply all-1g.10gb", code=4)
    assert f"PID {pid} (sleep, unit own-dcgm.service) on GPU 0" in message(job)
    assert host.instances() == [HALVES, HALVES] and host.show("own-dcgm.service", "MainPID") == str(pid)

    host.configure('[clients]\nstop = ["own-dcgm.service"]')
    host.migctl("apply all-1g.10gb")
    assert host.instances() == [SEVENTHS, SEVENTHS] and host.active("own-dcgm.service")


def test_work_that_would_stop_with_a_client_blocks_a_change_of_another_gpu(gpu_host, ansible):
    host = gpu_host(layout="3g.40gb")
    host.stand_in("nvidia-dcgm.service")
    pid = gpu_user(
        host,
        "train.service",
        f"0 at={host.migctl('top')['instances'][0]['placement']['start']}",
        unit="Requires=nvidia-dcgm.service",
    )

    with untouched(host):
        said = refusals(host, ansible, 1, {"7g.80gb": 1}, "add 1g --gpu 1", without="drop-in")
        assert_all_say(said, f"PID {pid}", "train.service would stop with nvidia-dcgm.service", "Wants=")
        host.migctl("add 1g --gpu 1 --wait-idle 1s --force", code=3)

    host.run("sed -i s/Requires=/Wants=/ /etc/systemd/system/train.service && systemctl daemon-reload")
    assert "nvidia-dcgm.service" in host.migctl("add 1g --gpu 1")["stopped"]
    assert host.show("train.service", "MainPID") == str(pid)
