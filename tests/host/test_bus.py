"""The D-Bus API on a real system bus, with polkit."""

import json
import time
from xml.etree import ElementTree

from host_checks import (
    HALVES,
    MANAGER,
    NAME,
    SEVENTHS,
    allow,
    announced_state,
    apply_with_reboot,
    assert_clients_waited,
    assert_no_reboot,
    at_rest,
    daemon_pid,
    history,
    message,
    outcome,
    paused_apply,
    restart_daemon,
    saved_layout,
    state,
    untouched,
)
from testhost import PROJECT, eventually

APPLY = f"busctl --timeout=120 call {MANAGER} Apply 'sa{{sv}}'"


def job_property(host, path, name):
    return json.loads(host.out(f"busctl -j get-property {NAME} {path} {NAME}.Job {name}"))["data"]


def error_name(host, arguments, user=None):
    done = host.run(
        f"dbus-send --system --print-reply --dest={NAME} /org/nvidia/Mig1 {arguments}", user=user, check=False
    )
    assert done.returncode
    return done.stderr.split()[1].rstrip(":")


def members(interface):
    """Everything that a caller can rely on. Arguments keep their order."""

    def describe(member):
        direction = "in" if member.tag == "method" else "out"
        arguments = [(arg.get("name"), arg.get("type"), arg.get("direction", direction)) for arg in member.iter("arg")]
        annotations = {note.get("name"): note.get("value") for note in member.iter("annotation")}
        return member.attrib, arguments, annotations

    return {(member.tag, member.get("name")): describe(member) for member in interface}


def own_interfaces(text):
    found = ElementTree.fromstring(text).findall("interface")
    return {one.get("name"): members(one) for one in found if not one.get("name").startswith("org.freedesktop.")}


def test_the_xml_is_what_the_daemon_serves(gpu_host):
    host = gpu_host(layout="all-enabled")
    served = {}
    for path in ("/org/nvidia/Mig1", "/org/nvidia/Mig1/job/1"):
        reply = host.out(f"busctl -j call {NAME} {path} org.freedesktop.DBus.Introspectable Introspect")
        served |= own_interfaces(json.loads(reply)["data"][0])
    documented = own_interfaces((PROJECT / f"dbus/{NAME}.xml").read_text())
    assert served.keys() == documented.keys() == {NAME, f"{NAME}.Job"}
    for interface in documented:
        assert served[interface] == documented[interface]
    tree = host.run(f"busctl tree {NAME}")
    assert "/org/nvidia/Mig1" in tree.stdout and tree.stderr == ""


def test_one_busctl_line_does_the_job(gpu_host):
    host = gpu_host()
    began = time.monotonic()
    assert host.out(f"{APPLY} all-1g.10gb 1 wait b true") == 'o "/org/nvidia/Mig1/job/1"'
    assert (host.instances(), saved_layout(host)) == ([SEVENTHS, SEVENTHS], "all-1g.10gb")
    assert announced_state(host) == "ready"
    assert_clients_waited(host, began)

    with untouched(host):
        for options in ("1 wiat b true", "1 wait s true"):
            refused = host.run(f"{APPLY} all-balanced {options}", check=False)
            assert refused.returncode and options.split()[1] in refused.stderr
    host.sim("fault change fail")
    assert host.run(f"{APPLY} all-balanced 1 wait b true", check=False).returncode
    assert job_property(host, "/org/nvidia/Mig1/job/2", "ErrorName") == f"{NAME}.Error.Driver"
    assert error_name(host, f"{NAME}.Cancel") == f"{NAME}.Error.NoJob"


def test_a_job_outlives_its_caller_signals_its_end_and_survives_a_restart(gpu_host):
    host = gpu_host()
    host.spawn(f"busctl -j --json=short monitor --match type=signal,sender={NAME} >/run/signals 2>/run/monitoring")
    eventually(lambda: host.out("cat /run/monitoring", check=False), "the monitor listens")
    host.sim("fault create-gi pause")

    path = json.loads(host.out(f"{APPLY} all-3g.40gb 0 -j"))["data"][0]
    host.sim("wait-paused 120")
    assert host.out(f"busctl get-property {MANAGER} CurrentJob") == f'o "{path}"'
    eventually(lambda: job_property(host, path, "Phase") == "set-instances", "the job shows its phase")
    assert (announced_state(host), job_property(host, path, "Result")) == ("applying", "")
    assert host.migctl("apply all-balanced", code=3)["error"]["kind"] == "Busy"
    host.sim("release")

    eventually(lambda: "JobFinished" in host.read("/run/signals"), "the job's end is signalled")
    signals = [json.loads(line) for line in host.read("/run/signals").splitlines()]
    end = [signal["member"] for signal in signals].index("JobFinished")
    assert signals[end]["payload"]["data"] == [path, "applied"]
    properties = {}
    for signal in signals[:end]:
        if signal["member"] == "PropertiesChanged":
            properties |= {name: value["data"] for name, value in signal["payload"]["data"][1].items()}
    assert [properties[name] for name in ("State", "CurrentJob", "Result")] == ["ready", "/", "applied"]

    jobs = history(host)
    restart_daemon(host)
    assert (job_property(host, path, "Result"), history(host)) == ("applied", jobs)
    assert host.migctl("apply all-3g.40gb")["id"] > jobs[-1]["id"]


def test_migctl_follows_its_job_across_a_restart_of_the_daemon(gpu_host):
    host = gpu_host()
    apply = paused_apply(host, "all-balanced")
    host.run(f"kill -KILL {daemon_pid(host)}")
    code, job = outcome(apply)
    assert (code, job["result"]) == (4, "rolled-back")


def test_sigterm_ends_a_migctl_whose_daemon_is_gone(gpu_host):
    host = gpu_host()
    apply = paused_apply(host, "all-balanced")
    host.run("systemctl mask migd.service && systemctl kill --signal=KILL migd.service")
    host.run("kill -TERM $(cat /run/migctl.pid)")
    # Well within the time that it gives a daemon to come back, and that systemd gives it at a shutdown.
    apply.wait(45)
    code, job = outcome(apply)
    assert (code, job["result"]) == (7, "unknown")


def test_an_ordinary_user_reads_but_changes_nothing_until_polkit_allows_it(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    with untouched(host):
        for query in ("status", "layouts", "profiles", "history", "plan all-balanced", "assert all-3g.40gb", "wait"):
            host.migctl(query, user="tester")
        for change in ("apply all-balanced", "forget", "cancel", "reset-failed"):
            assert "sudo" in message(host.migctl(f"--no-ask-password {change}", code=7, user="tester")), change
        assert host.run(f"{APPLY} all-balanced 0", user="tester", check=False).returncode
        challenge = "org.freedesktop.DBus.Error.InteractiveAuthorizationRequired"
        assert error_name(host, f"{NAME}.Reload", user="tester") == challenge

    allow(host, "apply")
    host.run(f"{APPLY} all-1g.10gb 1 wait b true", user="tester")
    assert host.instances() == [SEVENTHS, SEVENTHS]
    assert history(host)[-1]["requested_by"].startswith("uid 1000")
    host.migctl("reset-failed", code=7, user="tester")

    host.run("systemctl mask --now polkit.service")
    host.migctl("apply all-3g.40gb", code=7, user="tester")
    host.migctl("apply all-3g.40gb")


def test_following_a_label_takes_the_right_to_apply_and_ends_with_the_connection(gpu_host):
    host = gpu_host()
    follow = f"{NAME}.FollowLabel string:gpu-7"
    standard = "org.freedesktop.DBus.Error."
    assert error_name(host, f"{follow} string:halves", user="tester") == standard + "InteractiveAuthorizationRequired"
    assert error_name(host, f"{follow} 'string:two words'") == standard + "InvalidArgs"

    folder_time = "stat -c %y /run/migd"
    at_rest(host)
    before = host.out(folder_time)
    host.run(f"busctl call {MANAGER} FollowLabel ss gpu-7 halves")
    assert host.out(folder_time) != before
    eventually(lambda: "followed-label.json" not in host.out("ls /run/migd"), "the record goes with busctl")


def test_migctl_gives_up_on_a_daemon_whose_replies_are_dropped_and_changes_nothing(gpu_host):
    host = gpu_host()
    deny = f'<deny receive_sender="{NAME}" receive_type="method_return" receive_requested_reply="true"/>'
    allow(host, "apply")
    host.write("/etc/dbus-1/system.d/deaf.conf", f'<busconfig><policy user="tester">{deny}</policy></busconfig>')
    host.run("systemctl reload dbus.service")
    with untouched(host):
        for migctl in [host.spawn(f"migctl {command}", user="tester") for command in ("status", "apply all-1g")]:
            assert "SELinux" in migctl.communicate(timeout=120)[1] and migctl.returncode == 7


def test_rebooting_takes_a_polkit_action_of_its_own(gpu_host):
    host = gpu_host("A100-80GB")
    host.sim("passthrough all")
    allow(host, "apply")
    with untouched(host):
        assert "org.nvidia.mig1.reboot" in message(host.migctl("apply all-1g --reboot=always", code=7, user="tester"))
    assert host.migctl("apply all-3g.40gb", code=5, user="tester")["result"] == "reboot-required"
    assert_no_reboot(host)

    allow(host, "apply", "reboot")
    apply_with_reboot(host, "all-3g.40gb", user="tester")
    assert host.instances() == [HALVES]


def test_a_query_starts_the_daemon_without_disturbing_anything_unless_it_is_disabled(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.sim("destroy 0 at=4")
    host.run("systemctl stop migd.service")
    with untouched(host):
        assert host.migctl("status", code=1, user="tester")["state"] == "drifted"
        at_rest(host)
    assert host.active("migd.service")

    host.run("systemctl disable --now migd.service")
    assert host.migctl("status", code=7)["error"]["kind"] == "NoDaemon"
    assert not host.active("migd.service")


def test_a_second_daemon_does_not_take_the_name(gpu_host):
    host = gpu_host()
    pid = daemon_pid(host)
    assert host.run("migd", check=False).returncode
    assert f"PID={pid}" in host.out(f"busctl status {NAME}").splitlines()
    assert state(host) == "unmanaged"


def test_the_daemon_comes_back_after_a_restart_of_the_bus(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    with untouched(host):
        host.run("systemctl restart dbus.service")
        assert at_rest(host)["state"] == "ready"
    host.migctl("apply all-1g.10gb")
