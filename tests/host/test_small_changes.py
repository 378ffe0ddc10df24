"""`add`, `remove`, `undo` and `reapply` over the bus."""

import time

from host_checks import MANAGER, assert_clients_waited, gpu_user, saved_layout, state


def test_small_changes_are_jobs_on_the_bus_and_outlast_a_reboot(gpu_host):
    host = gpu_host("2xH100-80GB", layout="3g")
    first, began = host.placements(), time.monotonic()
    gpu_user(host, "training.service", f"1 at={first[1][0][0]}")

    def call(options, method="Apply", **more):
        return host.run(f"busctl --timeout=120 call {MANAGER} {method} 'sa{{sv}}' '' {options}", **more)

    assert "create-instance" in call("2 add s 1g gpus as 1 1", "Plan", user="tester").stdout
    assert "not authorized" in call("1 add s 1g", user="tester", check=False).stderr
    call("3 add s 1g gpus as 1 1 wait b true")
    assert host.instances() == [["3g.40gb"], ["1g.10gb", "3g.40gb"]] and host.active("training.service")
    assert_clients_waited(host, began)
    added = host.placements()
    assert "in use" in call("3 remove s 3g gpus as 1 1 wait b true", check=False).stderr
    for options in ("2 add s 1g undo b true", "2 undo b true gpus as 1 0", "2 remove s 1g mode-only b true"):
        assert call(options, check=False).returncode, options

    host.run("systemctl disable training.service")
    host.reboot()
    host.sim("destroy all")
    host.migctl("reapply --gpu 0")
    host.migctl("undo")
    assert host.placements() == [[], []]
    call("2 reapply b true wait b true")
    assert (host.placements(), state(host)) == (added, "ready")
    host.migctl("remove 1g")
    assert (host.placements(), saved_layout(host)) == (first, "3g.40gb")
