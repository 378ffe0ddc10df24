"""One command changes the layout, and the node comes back true."""

import re

import pytest

from cluster import GRES_CONF, LARGE, NODE, OPTIONS, REMOTE_CONF, SLURM_CONF, SMALL, on
from testhost import eventually

KINDS = ("local", "dynamic", "remote")


@on(["local", "dynamic"], always=["22.05-local", "24.11-dynamic"])
def test_one_command_goes_to_large_instances_and_one_goes_back(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    files = {path: host.read(path) for path in (GRES_CONF, SLURM_CONF, OPTIONS)}
    started = host.show(node.controller, "InvocationID")
    assert host.migctl(f"apply {LARGE}")["warnings"] == []
    assert node.in_service() and node.offered() == {"3g.40gb": 4}
    assert node.srun("3g.40gb") and not node.srun("1g.10gb")
    assert host.read(GRES_CONF).startswith("# Ours\n")
    assert (host.show(node.controller, "InvocationID") != started) == ((version, kind) == ("22.05", "local"))

    assert host.migctl(f"apply {SMALL}")["warnings"] == []
    assert node.in_service() and node.offered() == {"1g.10gb": 14}
    assert node.srun("1g.10gb") and not node.srun("3g.40gb")
    assert {path: host.read(path) for path in files} == files
    eventually(lambda: not host.active("migd-slurm.service"), "nothing of the integration runs on")
    assert host.out("systemctl list-units --failed --plain --no-legend 'mig*' 'slurm*'") == ""


@on(KINDS, always=["24.11-local", "22.05-dynamic"])
def test_a_job_on_an_untouched_gpu_runs_through_both_changes(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    job = node.submit("1g.10gb")
    (blocker,) = host.migctl(f"plan {LARGE}")["blockers"]
    other = f"--gpu {1 - blocker['gpu']}"
    plan = host.migctl(f"plan {LARGE} {other}")
    assert plan["blockers"] == [] and f"does not wait for Slurm job {job}" in plan["warnings"][0]

    # Slurm would kill the job if it heard of another number of devices.
    assert f"waiting for Slurm job {job} to end" in host.migctl(f"apply {LARGE} {other}")["warnings"][0]
    assert node.existing() == {"1g.10gb": 7, "3g.40gb": 2} and f"Slurm job {job}" in node.reason()
    assert host.migctl(f"apply {SMALL} {other}")["warnings"] == []
    assert node.in_service() and node.srun("1g.10gb")

    host.migctl(f"apply {LARGE} {other}")
    node.finish(job)
    if kind == "remote":
        node.do_as_told()
    node.await_true()
    assert node.srun("3g.40gb")


@on(["local"], always=["22.05-local"])
def test_with_as_many_devices_as_before_the_node_returns_under_a_running_job(slurm, version, kind):
    node = slurm(version, kind, LARGE)
    job = node.submit("3g.40gb")
    assert node.host.migctl("apply 2g.20gb:2 --gpu 1")["warnings"] == []
    assert node.in_service() and node.srun("2g.20gb")
    assert [blocker["gpu"] for blocker in node.host.migctl(f"plan {SMALL}")["blockers"]] == [0]
    node.finish(job)


@pytest.mark.slow
@on(["local"], always=["24.11-local"])
def test_where_devices_are_constrained_the_node_waits_for_a_job_that_could_open_a_new_one(slurm, version, kind):
    """Only migd reads the setting here, because a test host has no cgroup plugin."""
    node = slurm(version, kind, LARGE)
    host = node.host
    host.run("echo ConstrainDevices=yes >>/etc/slurm/cgroup.conf")
    job, without_gpu = node.submit("3g.40gb"), node.submit(None)
    assert host.migctl("apply 2g.20gb:2 --gpu 1")["warnings"] == [] and node.in_service()

    (warning,) = host.migctl("apply 3g.40gb,1g.10gb --gpu 0")["warnings"]
    assert f"waiting for Slurm job {job} to end, because ConstrainDevices" in warning and not node.in_service()
    node.finish(job)
    node.await_true()

    assert host.migctl("apply all-on-demand --gpu 1")["warnings"] == []
    (warning,) = host.migctl(f"apply {LARGE} --gpu 1")["warnings"]
    assert f"waiting for Slurm job {without_gpu} to end" in warning and not node.in_service()
    node.finish(without_gpu)
    node.await_true()


@on(["local"], always=["22.05-local"])
def test_the_files_stay_as_they_were_while_a_jobs_device_would_get_another_number(slurm, version, kind):
    node = slurm(version, kind, LARGE)
    host = node.host
    host.migctl("apply 4g.40gb,2g.20gb --gpu 1")
    job = node.submit("4g.40gb")
    files = {path: host.read(path) for path in (GRES_CONF, SLURM_CONF)}
    host.write(
        "/etc/migd/layouts.d/shifted.yaml",
        """mig-configs:
  shifted:
  - {devices: [0], mig-enabled: true, mig-devices: {7g.80gb: 1}}
  - {devices: [1], mig-enabled: true, mig-devices: {4g.40gb: 1, 2g.20gb: 1, 1g.10gb: 1}}
""",
    )
    assert f"waiting for Slurm job {job} to end" in host.migctl("apply shifted")["warnings"][0]
    assert {path: host.read(path) for path in files} == files
    node.finish(job)
    node.await_true()
    assert node.srun("7g.80gb")


@on(["local", "dynamic"], always=["24.11-local"])
def test_an_allocated_device_is_waited_for_though_no_process_is_on_it(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    job, changes = node.submit("1g.10gb"), host.changes()
    assert re.search(
        rf"Blocker +Slurm job {job} on GPU \d, 1g.10gb at \d", host.out(f"migctl plan {LARGE}", user="tester")
    )

    def waiting_apply(options=""):
        apply = host.spawn(f"migctl apply {LARGE} {options}")
        assert any(f"waiting for Slurm job {job}" in line for line in apply.stderr)
        assert node.reason().startswith("migd: ") and host.changes() == changes
        return apply

    apply = waiting_apply()
    host.migctl("cancel")
    assert apply.wait(60) == 4 and node.in_service()
    assert host.migctl(f"apply {LARGE} --wait-idle 1s", code=3)["blockers"][0]["holder"] == f"Slurm job {job}"
    assert node.in_service()

    apply = waiting_apply(f"--expect-plan {host.migctl(f'plan {LARGE}')['digest']}")
    node.finish(job)
    assert apply.wait(60) == 0
    assert node.in_service() and node.offered() == {"3g.40gb": 4}

    host.sim("busy 0 at=0")
    assert host.migctl(f"apply {SMALL}", code=3)["error"]["kind"] == "InUse"
    assert node.in_service()


@on(["local", "dynamic"], always=["22.05-dynamic"])
def test_a_job_with_a_process_on_its_instance_is_waited_for(slurm, version, kind):
    node = slurm(version, kind, "all-7g.80gb")
    job = node.submit("7g.80gb", opens="0 at=0")
    blockers = node.host.migctl(f"plan {LARGE}")["blockers"]
    assert any(blocker["unit"] == "slurmd.service" for blocker in blockers)
    apply = node.host.spawn(f"migctl apply {LARGE}")
    assert any(f"waiting for Slurm job {job}" in line for line in apply.stderr)
    node.finish(job)
    assert apply.wait(60) == 0
    assert node.in_service() and node.offered() == {"3g.40gb": 4}


@on(["local"])
def test_add_remove_and_undo_keep_the_node_true(slurm, version, kind):
    node = slurm(version, kind, LARGE)
    for command, offered in (
        ("remove 3g.40gb --gpu 1", {"3g.40gb": 3}),
        ("add 1g.10gb --gpu 1", {"3g.40gb": 3, "1g.10gb": 1}),
        ("undo", {"3g.40gb": 3}),
    ):
        node.host.migctl(command)
        assert node.in_service() and node.offered() == offered


@on(["local"])
def test_a_new_instance_keeps_clear_of_an_allocated_one(slurm, version, kind):
    node = slurm(version, kind)
    job = node.submit("1g.10gb")
    digest = node.host.migctl("plan 3g.40gb,1g.10gb:3")["digest"]
    node.host.migctl(f"apply 3g.40gb,1g.10gb:3 --expect-plan {digest}")
    node.finish(job)
    node.await_true()


@on(["remote"], always=["22.05-remote", "24.11-remote"])
def test_a_remote_controller_is_told_what_to_set_and_the_node_then_returns(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    for layout, new, old in ((LARGE, "3g.40gb", "1g.10gb"), (SMALL, "1g.10gb", "3g.40gb")):
        before = host.read(REMOTE_CONF)
        (warning,) = host.migctl(f"apply {layout}")["warnings"]
        wanted = f"set Gres=gpu:nvidia_a100_{new}:{node.existing()[new]} for {NODE} "
        assert wanted in warning and not node.in_service()
        # Each refused registration replaces the reason with Slurm's own, until migd's next pass.
        eventually(lambda wanted=wanted: wanted in node.reason(), "the drain reason says what to set")
        assert host.read(REMOTE_CONF) == before
        assert node.doctor()["severity"] == "error"
        node.do_as_told()
        node.await_true()
        assert node.srun(new) and not node.srun(old)
        assert node.doctor()["severity"] == "ok"


@on(KINDS, always=["24.11-dynamic"])
def test_an_administrators_drain_is_never_lifted(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host

    def assert_left_drained(reason):
        node.await_rest()
        assert node.offered() == node.existing()
        assert node.reason() == reason and "DRAIN" in node.node()[0]
        node.resume()
        node.await_service()

    node.drain("gres/gpu has a bad fan [rack 4]")
    host.migctl(f"apply {LARGE}")
    if kind == "remote":
        node.set_remote_gres()
    assert_left_drained("gres/gpu has a bad fan [rack 4]")

    job = node.submit("3g.40gb")
    apply = host.spawn(f"migctl apply {SMALL}")
    eventually(lambda: not node.in_service(), "migd has drained the node")
    node.drain("new cable")
    node.finish(job)
    assert apply.wait(60) == 0
    if kind == "remote":
        node.set_remote_gres()
    assert_left_drained("new cable")


@on(["local", "dynamic"], always=["22.05-local"])
def test_the_node_is_true_after_a_rollback_and_after_a_repair(slurm, version, kind):
    node = slurm(version, kind, LARGE)
    host = node.host
    host.sim("fault create-gi fail nth=3")
    assert host.migctl(f"apply {SMALL}", code=4)["result"] == "rolled-back"
    assert node.in_service() and node.offered() == {"3g.40gb": 4} and node.srun("3g.40gb")

    node.await_rest()
    host.sim("destroy 1 at=0")
    finding = node.doctor()
    assert finding["severity"] == "error" and re.search(r"3g.40gb:4 .* its GPUs are \S+3g.40gb:3", finding["message"])
    host.run("systemctl start migd-slurm")
    node.await_rest()
    assert node.in_service() and node.offered() == {"3g.40gb": 3}

    host.configure('[drift]\naction = "repair"')
    host.run("systemctl reload migd")
    eventually(lambda: node.existing() == {"3g.40gb": 4}, "the drift is repaired")
    node.await_true()
    assert node.srun("3g.40gb")


@on(["local", "dynamic"])
def test_mig_is_turned_off_and_on_under_the_sites_own_names(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    host.configure('[slurm]\ntypes = ["A100", "3g.40gb"]')
    for layout, gres in (("all-disabled", "gpu:a100:2"), (LARGE, "gpu:3g.40gb:4")):
        assert host.migctl(f"apply {layout}")["warnings"] == []
        assert host.out(f"sinfo --noheader --nodes={NODE} --format=%G") == gres
        host.run(f"srun --immediate=20 --gres={gres} true")


@on(["local", "dynamic"], always=["22.05-dynamic", "24.11-local"])
def test_autodetect_gives_a_job_its_mig_uuid(slurm, version, kind):
    node = slurm(version, kind, autodetect=True)
    host = node.host
    gres_conf = host.read(GRES_CONF)
    assert host.migctl("apply 3g.40gb,1g.10gb:3")["warnings"] == []
    # 22.05 makes the name up from the memory.
    large = {"22.05": "3g.39gb", "24.11": "3g.40gb"}[version]
    assert node.in_service() and node.offered() == {large: 2, "1g.10gb": 6}
    assert host.read(GRES_CONF) == gres_conf

    for profile in ("1g.10gb", large):
        job = node.submit(profile)
        blockers = host.migctl("plan all-disabled")["blockers"]
        (blocker,) = [blocker for blocker in blockers if blocker.get("holder") == f"Slurm job {job}"]
        instances = host.migctl("status")["gpus"][blocker["gpu"]]["mig"]["instances"]
        (held,) = [it for it in instances if blocker["instance"] == f"{it['profile']} at {it['placement']['start']}"]
        assert host.read(f"/tmp/began-{job}").strip() == held["compute"][0]["uuid"]


@on(["local"], always=["24.11-local"])
def test_the_sites_own_type_comes_back_with_its_gpus(slurm, version, kind):
    cluster = slurm(version, kind, "all-disabled", integrated=False)
    host = cluster.host
    cluster.set_up_anew("gpu:a100:2", "Name=gpu Type=a100 File=/dev/nvidia[0-1]\n")
    host.configure("[slurm]\nenabled = true")
    host.run("systemctl daemon-reload")
    assert cluster.doctor()["severity"] == "ok"

    for layout in LARGE, "all-disabled":
        assert host.migctl(f"apply {layout}")["warnings"] == []
    host.run("srun --immediate=20 --gres=gpu:a100:2 true")
