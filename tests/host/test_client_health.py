"""The host's state follows what its clients and its `before` units really do, whatever their type."""

import time

from host_checks import HOLD, changes_since, message, outcome, state, status, untouched
from testhost import eventually

MODEL = "model.service"
SETTINGS = '[clients]\nextend-stop = ["model", "echo@*"]\nbefore = ["drain"]\n'
# Fails soon after it has started, for as long as /run/broken exists.
FRAGILE = "sh -c 'sleep 0.3; test ! -e /run/broken && exec sleep infinity'"


def test_a_before_unit_with_no_type_is_waited_for_and_a_masked_one_refuses(gpu_host):
    host = gpu_host("H100-80GB", settings=SETTINGS)
    host.write("/usr/local/bin/hold", HOLD, mode=0o755)
    host.stand_in("drain.service", command="sh -c 'hold drain; test ! -e /run/veto'", start=False)
    for veto, code in (True, 3), (False, 0):
        host.run(f"rm -f /run/held-drain /run/veto; touch /run/hold-drain {'/run/veto' if veto else ''}")
        began, apply = time.monotonic(), host.spawn("migctl --json apply all-3g")
        eventually(lambda: host.exists("/run/held-drain"), "the drain runs")
        assert status(host)["job"]["phase"] == "before"
        host.run("rm /run/hold-drain")
        assert (outcome(apply)[0], changes_since(host, began) == []) == (code, veto)

    host.run("rm /etc/systemd/system/drain.service && systemctl mask drain.service")
    with untouched(host):
        assert "drain.service is masked" in message(host.migctl("apply all-7g", code=3))


def test_the_state_follows_clients_that_die_loop_are_slow_or_serve_one_connection(gpu_host):
    host = gpu_host("H100-80GB", settings=SETTINGS)
    for layout, restart in ("all-3g", "no"), ("all-7g", "always"):
        host.stand_in(MODEL, command=FRAGILE, service=f"Restart={restart}")
        eventually(lambda: host.out("pgrep -f '^sleep infinity' --count") == "2", "the model and kubelet run")
        host.run("touch /run/broken")
        host.migctl(f"apply {layout}", code=None)
        eventually(lambda: state(host) == "degraded", "the model has died")
        assert all(MODEL in status(host)["problems"][0] for _ in range(3))
        host.migctl("doctor", code=1)
        host.migctl("wait", code=0)
        host.run(f"rm /run/broken && systemctl stop {MODEL} && systemctl start {MODEL}")
        assert state(host) == "ready"

    host.write("/etc/systemd/system/echo.socket", "[Socket]\nListenStream=/run/echo.sock\nAccept=yes\n")
    host.write("/etc/systemd/system/echo@.service", "[Service]\nExecStart=cat\nStandardInput=socket\n")
    host.run("systemctl daemon-reload && systemctl start echo.socket")
    connect = "import socket; peer = socket.socket(socket.AF_UNIX); peer.connect('/run/echo.sock'); peer.recv(1)"
    caller = host.spawn(["python3", "-c", connect])
    eventually(lambda: host.out("pgrep -x cat", check=False), "the connection is served")
    assert "echo.socket" in host.migctl("apply all-3g")["stopped"]
    caller.wait(60)
    assert host.active("echo.socket") and state(host) == "ready"

    host.write("/usr/local/bin/hold", HOLD, mode=0o755)
    slow = "sh -c 'hold ready; systemd-notify --ready; exec sleep infinity'"
    host.stand_in(MODEL, command=slow, service="Type=notify\nNotifyAccess=all\nTimeoutStartSec=1h")
    host.configure(SETTINGS + '[timeouts]\nunit = "5s"')
    host.run("touch /run/hold-ready")
    host.migctl("apply all-7g", code=6)
    assert state(host) == "degraded"
    host.run("rm /run/hold-ready")
    eventually(lambda: state(host) == "ready", "the slow client runs")


def test_clients_that_gave_up_before_a_late_driver_came_are_started(gpu_host):
    host = gpu_host("H100-80GB", settings=SETTINGS + '[boot]\ndriver-timeout = "1s"', layout="all-3g")
    limit = "StartLimitIntervalSec=1h\nStartLimitBurst=2"
    needs_gpu = "sh -c 'nvidia-smi -L && exec sleep infinity'"
    host.stand_in(MODEL, command=needs_gpu, unit=limit, service="Restart=on-failure")
    host.sim("set driver=absent")
    host.reboot()
    eventually(lambda: host.show(MODEL, "ActiveState") == "failed", "systemd has given up")
    host.sim("set driver=loaded")
    eventually(lambda: state(host) == "ready" and host.active(MODEL), "the model runs on its layout")
