"""The built extension's container, run as PID 1 against the simulated driver and a stand-in machined."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from talos_kubelet import kubelet_with_pod
from talos_machined import Service
from talos_node import children, until

EXAMPLES = Path(__file__).parents[2] / "talos/examples"
SMALL, LARGE = ["1g.10gb"] * 7, ["3g.40gb"] * 2
STOPS_DCGM = '\n[clients]\nstop = ["ext-dcgm"]\n'


def layout(name):
    return f'layout = "{name}"\n'


def apply(node, settings, **files):
    node.configure(settings, **files)
    status = node.settled()
    assert status["state"] == "ready", node.log()
    return status


@pytest.mark.parametrize("library_folder", ["usr/local/lib", "usr/local/glibc/usr/lib"])
def test_the_example_config_is_applied_and_kept_across_a_reboot(node, library_folder):
    node.add_gpus("H100,A100", library_folder)
    example = yaml.safe_load((EXAMPLES / "layout.yaml").read_text())
    files = {file["mountPath"]: file["content"] for file in example["configFiles"]}
    wanted = [["1g.10gb"] * 4 + ["3g.40gb"]] * 2

    assert apply(node, "", **files)["layout"] == "inference"
    assert node.profiles() == wanted
    persistenced = "ext-nvidia-persistenced"
    assert node.machined.calls == [f"stop {persistenced}", "restart ext-nvidia-cdi-gen", f"start {persistenced}"]
    node.machined.settle()
    assert node.machined.services["ext-nvidia-cdi-gen"].runs == 1
    assert "inference" in node.log() and "\x1b" not in node.log()
    assert "selected.toml" in [path.name for path in (node.root / "var/lib/migd").iterdir()]
    assert (node.root / "run/migd/migd.sock").stat().st_mode & 0o077 == 0
    assert "inference" in node.migctl("status").stdout

    node.reboot()
    assert node.settled()["state"] == "ready"
    assert node.profiles() == wanted


def test_a_changed_config_is_applied_with_clients_stopped_and_cdi_refreshed_first(node):
    node.add_gpus("2xH100")
    apply(node, layout("all-1g.10gb"))
    seen = []
    node.machined.on_call = lambda call: seen.append((call, node.profiles()))
    apply(node, layout("all-3g.40gb") + STOPS_DCGM)
    assert seen == [
        ("stop ext-dcgm", [SMALL] * 2),
        ("restart ext-nvidia-cdi-gen", [LARGE] * 2),
        ("start ext-dcgm", [LARGE] * 2),
    ]

    changes = node.machine()["counters"]["changes"]
    apply(node, layout("all-3g.40gb") + STOPS_DCGM)
    assert node.machine()["counters"]["changes"] == changes
    assert node.machined.calls == ["restart ext-nvidia-cdi-gen"]


def test_a_layout_edited_under_its_name_is_applied(node):
    node.add_gpus("H100")
    for devices, wanted in (("1g.10gb: 7", SMALL), ("3g.40gb: 2", LARGE)):
        text = f"mig-configs: {{site: [{{devices: all, mig-enabled: true, mig-devices: {{{devices}}}}}]}}"
        apply(node, layout("site"), **{"/etc/migd/layouts.d/site.yaml": text})
        assert node.profiles() == [wanted]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('layuot = "all-3g.40gb"', "layuot"),
        (layout("no-such-layout"), "no-such-layout"),
        (layout("all-3g.40gb") + '[clients]\nstop = ["kubelet"]', "only for ext-* services"),
    ],
)
def test_a_bad_config_is_reported_and_costs_neither_the_service_nor_the_layout(node, settings, cause):
    node.add_gpus("H100")
    apply(node, layout("all-1g.10gb"))
    node.configure(settings)
    status = node.settled()
    assert cause in str(status["problems"] + status["warnings"])
    assert cause in node.log()
    assert node.profiles() == [SMALL]

    apply(node, layout("all-3g.40gb"))
    assert node.profiles() == [LARGE]


def test_a_node_without_a_gpu_or_a_config_keeps_its_service_up(node):
    node.start()
    assert node.settled()["state"] in ("unmanaged", "no-driver")
    assert node.machined.calls == []
    assert node.stop()


def test_a_late_driver_is_waited_for(node):
    node.add_gpus("H100")
    node.simctl("set driver=absent")
    node.configure(layout("all-1g.10gb"))
    node.wait(lambda: "all-1g.10gb" in node.log())
    node.simctl("set driver=loaded")
    assert node.settled()["state"] == "ready"
    assert node.profiles() == [SMALL]


@pytest.mark.parametrize(("next_layout", "wanted"), [("all-3g.40gb", LARGE), ("all-2g.20gb", ["2g.20gb"] * 3)])
@pytest.mark.parametrize("by", ["config", "migctl"])
def test_a_kill_in_mid_job_is_recovered_from(node, by, next_layout, wanted):
    node.add_gpus("H100")
    apply(node, layout("all-1g.10gb") + STOPS_DCGM)
    node.simctl("fault change pause nth=3 after=true")
    if by == "config":
        node.configure(layout("all-3g.40gb") + STOPS_DCGM)
    else:
        client = subprocess.Popen(node.migctl_command("apply", "all-3g.40gb"), stderr=subprocess.DEVNULL)
    node.simctl("wait-paused")
    # The driver call does not return, so Talos's 10 s would end the same way.
    assert not node.stop(grace=0.2)
    if by == "migctl":
        client.kill()
        client.wait()
    node.simctl("release")
    assert node.machined.services["ext-dcgm"].state == "Finished"

    apply(node, layout(next_layout) + STOPS_DCGM)
    assert node.profiles() == [wanted]
    assert node.machined.services["ext-dcgm"].state == "Running"


# What a CUDA process on a MIG device has open. The simulated nodes lead to no driver, so they are only named.
HOLD_NODES = (
    "import os, sys; [os.open(node, os.O_PATH) for node in sys.argv[1:]]; print(os.getpid(), flush=True); input()"
)


def test_a_busy_gpu_is_left_alone_and_its_user_found_in_the_nodes_processes(node):
    node.add_gpus("H100")
    node.add_capabilities()
    (gpu,) = apply(node, layout("all-3g.40gb"))["gpus"]
    device = gpu["mig"]["instances"][1]["compute"][0]
    nodes = [node.root / "dev/nvidia-uvm", node.root / f"dev/nvidia-caps/nvidia-cap{device['cap_minor']}"]
    nodes[0].touch()
    command = node.enter("/usr/bin/python3", "-c", HOLD_NODES, *nodes)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        pid = int(job.stdout.readline())
        node.simctl(f"busy 0 at=4 pid={pid}")
        changes = node.machine()["counters"]["changes"]
        node.configure(layout("all-1g.10gb"))
        assert f"PID {pid} (python3) on GPU 0, 3g.40gb at 4" in str(node.settled()["problems"])
        assert (node.profiles(), node.machine()["counters"]["changes"]) == ([LARGE], changes)
        job.communicate(b"\n")


def test_a_pod_with_no_process_keeps_its_device_through_an_apply_and_a_changed_config(node):
    node.add_gpus("H100")
    (gpu,) = apply(node, layout("all-3g.40gb"))["gpus"]
    uuid = gpu["mig"]["instances"][1]["compute"][0]["uuid"]
    with kubelet_with_pod(node.root, "train", "nvidia.com/mig-3g.40gb", uuid):
        refused = node.migctl("apply", "all-1g.10gb")
        assert refused.returncode == 3 and "pod default/train" in refused.stderr, refused
        checkpoint = node.root / "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
        checkpoint.write_text("{")
        plan = node.migctl("--json", "plan", "all-1g.10gb").stdout
        assert "pod default/train" in plan and "the devices of init containers are not known" in plan
        checkpoint.unlink()
        node.configure(layout("all-1g.10gb"))
        assert "pod default/train" in str(node.settled()["problems"])
        assert node.profiles() == [LARGE]
    apply(node, layout("all-1g.10gb"))
    assert node.profiles() == [SMALL]


def test_a_reset_reaches_fabric_manager_which_stays_up(node):
    node.add_gpus("2xA100")
    for words in ("set nvswitch=true", "passthrough all reset=works", "busy all kind=fabric-manager"):
        node.simctl(words)
    socket = node.root / "run/nvidia-fabricmanager/nvidia-fabricmanager/socket"
    socket.parent.mkdir(parents=True)
    socket.touch()
    apply(node, layout("all-1g.10gb"))
    assert node.profiles() == [SMALL] * 2 and node.machine()["counters"]["resets"] == 2


def test_a_layout_file_that_was_dropped_from_the_config_is_no_broken_layout(node):
    node.add_gpus("H100")
    # Talos leaves its mount point behind until a reboot.
    status = apply(node, layout("all-1g.10gb"), **{"/etc/migd/layouts.d/dropped.yaml": ""})
    assert "dropped.yaml" not in str(status["warnings"]) + node.log() + node.migctl("layouts").stderr


def test_a_failing_refresh_is_reported_without_waiting_for_its_retries(node):
    node.add_gpus("H100")
    apply(node, layout("all-1g.10gb"))
    node.machined.services["ext-nvidia-cdi-gen"] = Service("Finished", oneshot=True, crashes=True)
    result = node.migctl("apply", "all-3g.40gb")
    assert result.returncode == 6
    assert "talosctl logs ext-nvidia-cdi-gen" in result.stdout + result.stderr


def test_no_reboot_is_asked_for_by_default(node):
    node.add_gpus("A100")
    node.simctl("passthrough all")
    node.configure(layout("all-1g.10gb"))
    assert node.settled()["state"] == "reboot-required"
    assert not [call for call in node.machined.calls if call.startswith("reboot")]
    node.machined.settle()
    assert node.machined.services["ext-nvidia-persistenced"].state == "Running"

    node.reboot()
    assert node.settled()["state"] == "ready"
    assert node.profiles() == [SMALL]


@pytest.mark.parametrize(("helps", "state"), [("true", "ready"), ("false", "failed")])
def test_a_layout_gets_one_power_cycle_and_no_more(node, helps, state):
    node.add_gpus("A100")
    node.simctl(f"passthrough all reboot-helps={helps}")
    node.configure(layout("all-1g.10gb") + 'reboot = "if-idle"')
    node.wait(lambda: "reboot POWERCYCLE" in node.machined.calls)
    assert node.stop()

    for _ in range(2):
        node.reboot()
        assert node.settled()["state"] in (state, "reboot-required" if state == "failed" else state)
        assert not [call for call in node.machined.calls if call.startswith("reboot")]


def test_orphans_are_reaped(node):
    node.start()
    node.settled()
    enter = ["nsenter", "--target", str(node.pid), "--pid", "sh", "-c", "sleep 600 >&- 2>&- &"]
    subprocess.run(enter, check=True)
    (orphan,) = [pid for pid in children(node.pid) if Path(f"/proc/{pid}/comm").read_text() != "migd\n"]
    os.kill(orphan, signal.SIGKILL)
    until(lambda: orphan not in children(node.pid))


def test_an_idle_service_with_many_instances_does_nothing(node):
    node.add_gpus("8xH100")
    apply(node, layout("all-1g.10gb"))
    (daemon,) = children(node.pid)

    def activity():
        tasks = [task for pid in (node.pid, daemon) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")]
        assert tasks
        return sum(int(task.read_text().split()[0]) for task in tasks), node.machined.requests

    # Once the job's last writes are over, a whole second passes without the service being scheduled.
    def is_still():
        before = activity()
        with pytest.raises(subprocess.TimeoutExpired):
            node.service.wait(1)
        return activity() == before

    until(is_still, timeout=5)
    assert node.machine()["sessions"] == []
    assert children(daemon) == []
