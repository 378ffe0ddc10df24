"""The boot job, the gate and the generator, across real reboots."""

import time

import pytest

from host_checks import (
    GATE,
    HALVES,
    HOLD_CLIENTS,
    KUBELET,
    ONESHOT,
    REFRESH,
    SELECTED,
    SEVENTHS,
    announced_state,
    assert_clients_waited,
    assert_no_reboot,
    changes_since,
    failed_units,
    history,
    restart_daemon,
    saved_layout,
    state,
    status,
    steps,
    untouched,
)
from testhost import eventually

SITE = "version: v1\nmig-configs:\n  site: [{devices: all, mig-enabled: true, mig-devices: %s}]\n"


def test_the_same_placements_are_back_before_any_client_starts(gpu_host):
    clients = [KUBELET, "k3s.service", "nvsm-core.service", "own.service"]
    host = gpu_host("A100-80GB,H100-80GB", settings='[clients]\nstop = ["kubelet.service", "own.service"]', boot=False)
    for client in clients[1:]:
        host.stand_in(client)
    host.stand_in(REFRESH, command="true", service="Type=oneshot")
    host.boot()
    # Not where the planner would put them.
    host.sim("create all 1g.10gb at=5", "create all 2g.20gb at=2")
    host.migctl("apply 1g.10gb,2g.20gb")
    placements, began = host.placements(), time.monotonic()
    host.sim("delays create-gi=0.1")

    host.reboot()

    assert (host.placements(), state(host), failed_units(host)) == (placements, "ready", [])
    changes = changes_since(host, began)
    assert [change["gpu"] for change in changes if change["call"] == "set-mode"] == [1]
    refreshed = host.events(REFRESH, began)
    assert refreshed[0].time > changes[-1]["ended"]
    for client in clients:
        assert_clients_waited(host, began, client)
        assert steps(host, began, client) == [(client, "stop"), (client, "start")]
        assert host.events(client)[-1].time > refreshed[1].time
    assert history(host)[-1]["stopped"] == []
    assert_no_reboot(host, 1)


def test_the_layout_setting_is_applied_at_first_boot_and_again_when_it_changes(gpu_host):
    host = gpu_host(settings='layout = "all-3g.40gb"')
    (start,) = host.events(KUBELET)
    assert host.instances() == [HALVES, HALVES] and start.time > host.changes()[-1]["ended"]

    host.migctl("apply all-1g.10gb")
    host.reboot()
    assert host.instances() == [SEVENTHS, SEVENTHS]
    host.configure('layout = "all-7g.80gb"')
    host.reboot()
    assert (host.instances(), saved_layout(host)) == ([["7g.80gb"]] * 2, "all-7g.80gb")


def test_boot_finishes_with_a_socket_activated_runtime_and_a_late_refresh_unit(gpu_host):
    settings = 'layout = "all-3g.40gb"\n[clients]\nstop = ["kubelet.service", "docker.service", "docker.socket"]'
    host = gpu_host(settings=settings, boot=False)
    host.write("/etc/systemd/system/docker.socket", "[Socket]\nListenStream=/run/docker-stand-in.sock\n")
    host.write("/etc/systemd/system/sockets.target.d/docker.conf", "[Unit]\nWants=docker.socket\n")
    host.stand_in("docker.service", unit="Requires=docker.socket")
    host.stand_in("follower.service", unit=f"After={GATE}")
    host.stand_in(REFRESH, command="true", unit="After=multi-user.target", service="Type=oneshot")

    host.boot()

    assert (host.instances(), failed_units(host), state(host)) == ([HALVES, HALVES], [], "ready")
    assert all(host.active(unit) for unit in (KUBELET, GATE, "docker.socket", "docker.service", "follower.service"))
    assert not [entry for entry in host.journal("_PID=1") if "ordering cycle" in entry["MESSAGE"]]
    assert host.events(REFRESH)[0].time > host.changes()[-1]["ended"]


def test_a_client_that_runs_before_migd_is_stopped_at_boot_and_those_that_need_it_still_start(gpu_host):
    early = "nvidia-persistenced.service"
    host = gpu_host("H100-80GB", settings=f'layout = "all-3g.40gb"\n[clients]\nstop-for-mode = ["{early}"]', boot=False)
    host.stand_in(early)
    host.stand_in("slurmd.service", unit=f"Requires={early}\nAfter={early}")
    host.boot()
    assert (host.instances(), failed_units(host)) == ([HALVES], [])
    eventually(lambda: all(map(host.active, (early, "slurmd.service", KUBELET))), "every client runs")
    assert_clients_waited(host, 0, early)


def test_boot_completes_while_the_driver_hangs(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.configure('[boot]\ndriver-timeout = "1s"\n[timeouts]\ndriver-call = "2s"')
    host.sim("fault init hang times=forever")
    host.reboot()
    assert (failed_units(host), state(host)) == ([GATE], "no-driver")
    assert host.active(KUBELET)
    assert_no_reboot(host, 1)


def test_the_clients_wait_for_a_driver_that_is_20_seconds_late(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.sim("set driver-late=20")
    began = time.monotonic()
    host.reboot()
    assert (host.instances(), failed_units(host)) == ([HALVES, HALVES], [])
    assert changes_since(host, began)[0]["started"] > began + 20
    assert_clients_waited(host, began)


@pytest.mark.parametrize("driver", ["absent", "mismatch"])
def test_without_a_driver_the_gate_fails_and_the_layout_follows_when_one_comes(gpu_host, driver):
    # A mismatched driver is not polled, and the simulator cannot announce a module. So the drift check finds it.
    drift = '\n[drift]\ninterval = "2s"' if driver == "mismatch" else ""
    host = gpu_host(settings='[boot]\ndriver-timeout = "1s"' + drift, layout="all-3g.40gb")
    host.sim(f"set driver={driver}")
    host.reboot()
    assert (failed_units(host), host.migctl("status", code=7)["state"]) == ([GATE], "no-driver")
    assert host.active(KUBELET)
    assert_no_reboot(host, 1)

    began = time.monotonic()
    host.sim("set driver=loaded")
    eventually(lambda: announced_state(host) == "ready", "the layout is applied unasked")
    assert host.instances() == [HALVES, HALVES]
    assert_clients_waited(host, began)


def test_one_dead_gpu_leaves_the_others_partitioned(gpu_host):
    host = gpu_host("3xH100-80GB", layout="all-3g.40gb")
    host.sim("gpu 1 lost=true")
    host.reboot()
    assert host.instances() == [HALVES, [], HALVES]
    now = restart_daemon(host)
    assert now["state"] == "failed" and "GPU 1" in " ".join(now["problems"])
    assert failed_units(host) == [GATE] and host.active(KUBELET)
    assert_no_reboot(host, 1)


def test_hold_clients_keeps_them_down_until_the_first_verified_apply(gpu_host):
    host = gpu_host(settings=HOLD_CLIENTS, layout="all-3g.40gb")
    host.stand_in("slurmd.service", start=False)
    host.sim("fault create-gi fail times=forever gpu=1")
    began = time.monotonic()
    host.reboot()
    now = restart_daemon(host)
    assert now["state"] == "failed" and "GPU 1" in now["problems"][0] and "create" in now["problems"][0]
    host.migctl("apply all-3g.40gb", code=4)
    assert host.run(f"systemctl start {KUBELET}", check=False).returncode
    assert steps(host, began) == [(KUBELET, "stop")]

    host.sim("clear-faults")
    host.migctl("apply all-3g.40gb")
    assert state(host) == "ready" and not host.active("slurmd.service")
    assert_clients_waited(host, began)

    host.reboot()
    assert host.active(KUBELET) and failed_units(host) == []


def test_without_the_gate_the_layout_is_applied_when_the_driver_appears(gpu_host):
    host = gpu_host(settings="[boot]\ngate = false", layout="all-3g.40gb")
    host.sim("set driver=absent")
    host.reboot()
    assert host.active(KUBELET) and failed_units(host) == []

    host.sim("set driver=loaded")
    eventually(lambda: announced_state(host) == "ready", "the layout is applied unasked")
    assert host.instances() == [HALVES, HALVES] and host.active(KUBELET)


def test_a_job_killed_at_boot_is_finished_before_the_clients_start(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.sim("fault create-gi pause nth=2 after=true")
    began = time.monotonic()
    host.reboot(wait=False)
    host.sim("wait-paused 120")
    host.run("systemctl kill --signal=KILL migd.service")
    host.wait_boot()
    assert (host.instances(), failed_units(host)) == ([HALVES, HALVES], [])
    assert_clients_waited(host, began)


def test_settings_that_do_not_parse_still_leave_a_boot_with_the_layout_first(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.configure("[clients\n")
    began = time.monotonic()
    host.reboot()
    assert host.instances() == [HALVES, HALVES]
    assert_clients_waited(host, began)
    assert host.migctl("apply all-1g", code=2)["error"]["kind"] == "InvalidSettings"


def test_the_layout_comes_back_at_a_boot_with_a_full_disk(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.write("/etc/fstab", "full /var/lib/migd tmpfs nr_inodes=1 0 0\n")
    began = time.monotonic()
    host.reboot()
    assert "No space left" in host.run("touch /var/lib/migd/probe", check=False).stderr
    assert host.instances() == [HALVES, HALVES]
    assert_clients_waited(host, began)


def test_damaged_files_are_named_and_never_keep_the_host_from_booting(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.run("truncate -s 20 /var/lib/migd/*.json")
    host.reboot()
    assert host.instances() == [HALVES, HALVES] and host.active(KUBELET)

    host.write(SELECTED, "\0" * 100)
    host.reboot()
    now = host.migctl("status", code=1)
    assert SELECTED in " ".join(now["problems"]) and host.active(KUBELET)
    host.run("migctl reset-failed && migctl forget && migctl apply all-1g.10gb")
    assert state(host) == "ready"


def test_with_nothing_saved_instances_made_by_hand_are_left_alone(gpu_host):
    host = gpu_host()
    host.sim("create 0 3g.40gb")
    with untouched(host):
        host.run("rm /run/migd/booted")
        assert restart_daemon(host)["state"] == "unmanaged"
    host.reboot()
    assert (host.changes(), host.placements()) == ([], [[], None])


def test_a_layout_from_a_deleted_file_comes_back_and_the_administrators_files_are_never_written(gpu_host):
    host = gpu_host()
    own_files = "find /etc/migd /etc/systemd -type f ! -name selected.toml -printf '%p %i %T@\\n' | sort"
    before = host.out(own_files)
    host.write("/root/site.yaml", SITE % "{3g.40gb: 2}")
    host.run("migctl apply -f /root/site.yaml -c site && rm /root/site.yaml")
    host.sim("fault create-gi fail")
    host.migctl("apply all-1g.10gb", code=4)
    host.reboot()
    assert (host.instances(), saved_layout(host), host.out(own_files)) == ([HALVES, HALVES], "site", before)


def test_an_edit_under_the_same_name_shows_in_the_status_and_is_applied(gpu_host):
    host = gpu_host("A100-80GB")
    host.write("/etc/migd/layouts.d/site.yaml", SITE % "{3g.40gb: 2}")
    host.migctl("apply site")
    host.write("/etc/migd/layouts.d/site.yaml", SITE % "{1g.10gb: 3, 2g.20gb: 2}")
    assert any('"site"' in warning for warning in status(host)["warnings"])
    host.migctl("assert site", code=1)
    host.migctl("apply site")
    assert (host.instances(), status(host)["warnings"]) == ([["1g.10gb"] * 3 + ["2g.20gb"] * 2], [])


@pytest.mark.parametrize("gpus", [None, "T4 driver=absent", "T4", "H100"])
def test_a_host_with_nothing_chosen_boots_clean(gpu_host, gpus):
    host = gpu_host(gpus, settings=HOLD_CLIENTS, boot=False)
    host.stand_in("nv_peer_mem.service", command="true", service=ONESHOT)
    host.boot()
    assert (failed_units(host), state(host), history(host)) == ([], "unmanaged", [])
    assert all(host.active(unit) for unit in (GATE, KUBELET, "nv_peer_mem.service"))
    assert [entry["MESSAGE"] for entry in host.journal("-u", "migd.service", "-p", "warning")] == []


def test_restarting_the_daemon_while_it_waits_for_the_driver_keeps_the_gate_shut(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.sim("set driver=absent")
    began = time.monotonic()
    host.reboot(wait=False)
    eventually(lambda: status(host).get("job"), "the boot job waits")
    host.run("systemctl restart migd")
    host.sim("set driver=loaded")
    host.wait_boot()
    assert (state(host), failed_units(host)) == ("ready", [])
    assert steps(host, began) == [(KUBELET, "stop"), (KUBELET, "start")]
    assert_clients_waited(host, began)


def test_a_typo_in_the_settings_costs_neither_driver_root_nor_a_clients_order(gpu_host):
    good = HOLD_CLIENTS + '\n[clients]\nstop = ["trainer"]\n'
    host = gpu_host(driver_root=True, settings=good, layout="all-3g.40gb")
    host.stand_in("trainer.service")
    # Nothing of this file can be read, so only the last good settings know of the client.
    host.configure('[clients]\nstop = [\n  "trainer\n]')
    host.reboot()
    assert host.instances() == [HALVES] * 2 and GATE in host.show("trainer.service", "After")
    assert "AssertPathExists" in host.out("systemctl cat trainer.service") and host.active("trainer.service")
    assert "test.toml:3:" in status(host)["problems"][0]


def test_what_the_sandbox_hides_is_named(gpu_host):
    host = gpu_host("H100")

    def complaints(check):
        findings = host.migctl("doctor", code=None)["findings"]
        return [it["message"] for it in findings if it["check"] == check and it["severity"] != "ok"]

    for folder, count in ("/tmp", 1), ("/var/tmp", 1), ("/home/ops", 1), ("/etc/prom", 1), ("/var/lib/prom", 0):
        host.run(f"mkdir -p {folder}")
        host.write("/etc/migd/config.d/test.toml", f'publish.metrics-file = "{folder}/migd.prom"')
        assert [f"{folder}/migd.prom" in it for it in complaints("publish")] == [True] * count

    for folder in "/etc/migd/config.d", "/etc/migd/layouts.d", "/etc/migd":
        host.run(f"mkdir -p {folder} && mv {folder} /root/site && ln -s /root/site {folder}")
        host.run("systemctl restart migd")
        assert f"{folder} is a link to /root/site" in host.migctl("apply all-balanced", code=2)["error"]["message"]
        assert state(host) == "degraded"
        host.run(f"rm {folder} && mv /root/site {folder}")


def test_releasing_held_clients_starts_the_units_that_require_them(gpu_host):
    host = gpu_host(settings=HOLD_CLIENTS, layout="all-3g.40gb")
    needs_kubelet = f"Requires={KUBELET}\nAfter={KUBELET}"
    host.stand_in("enabled.service", unit=needs_kubelet)
    host.stand_in("disabled.service", unit=needs_kubelet, start=False)
    host.sim("fault create-gi fail times=forever")
    host.reboot()
    assert not host.active("enabled.service")
    host.sim("clear-faults")
    host.migctl("apply all-3g.40gb")
    assert [host.active(unit) for unit in (KUBELET, "enabled.service", "disabled.service")] == [True, True, False]
