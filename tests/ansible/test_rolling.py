"""The rolling playbook through three hosts that start without migd. Host b can change its MIG mode only by a reboot."""

import pytest

from testhost import BIN, PROJECT, checked, eventually

pytestmark = pytest.mark.slow

PLAYBOOK = "migd.mig.rolling"
SITE = {
    "migd_layout": "site",
    "migd_layouts": {"site": [{"devices": "all", "mig-enabled": True, "mig-devices": {"3g": 1, "2g": 2}}]},
    "migd_settings": {"reboot": "always", "clients": {"stop": ["trainer.service"], "serial": True}},
}
SPLIT = [["2g.20gb", "2g.20gb", "3g.40gb"]]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    checked([PROJECT / "packaging/build", "--quick", "--bin", BIN, "--out", folder, "deb"])
    return SITE | {"migd_package_file": str(next(folder.glob("migd_*.deb")))}


@pytest.fixture(scope="module")
def fleet(ansible, module_hosts, site):
    """The fleet after its first run."""
    boards = {"a": "H100-80GB", "b": "A100-80GB", "c": "A100-80GB"}
    fleet = {name: module_hosts(board, migd=False) for name, board in boards.items()}
    fleet["b"].sim("passthrough 0")
    fleet["a"].stand_in("trainer.service")
    preview = ansible.play(PLAYBOOK, {"a": fleet["a"]}, "--check", **site)
    assert preview.changed == {"a": 1} and not fleet["a"].exists("/usr/bin/migctl")
    ansible.play(PLAYBOOK, fleet, migd_serial=3, **site)
    return fleet


def test_the_first_run_installs_configures_applies_and_reboots_one_host(fleet):
    assert [host.instances() for host in fleet.values()] == [SPLIT] * 3
    assert [host.reboots() for host in fleet.values()] == [0, 1, 0]
    assert [event.what for event in fleet["a"].events("trainer.service")] == ["start", "stop", "start"]


def test_a_second_run_changes_nothing(ansible, fleet, site):
    before = [(host.changes(), host.reboots()) for host in fleet.values()]
    play = ansible.play(PLAYBOOK, fleet, migd_serial=3, **site)
    assert play.changed == {"a": 0, "b": 0, "c": 0}, play.output
    assert [(host.changes(), host.reboots()) for host in fleet.values()] == before


def test_check_mode_shows_an_edited_layout_and_changes_nothing(ansible, fleet):
    edited = {"site": [{"devices": "all", "mig-enabled": True, "mig-devices": {"3g": 1, "4g": 1}}]}
    variables = SITE | {"migd_layouts": edited, "migd_install": False}
    play = ansible.play(PLAYBOOK, {"a": fleet["a"]}, "--check", "--diff", **variables)
    assert play.changed == {"a": 2}
    assert "-GPU 0 (0000:07:00.0): 2g.20gb at 0" in play.output
    assert "+GPU 0 (0000:07:00.0): 4g.40gb at 0" in play.output
    assert "+trainer.service: stopped" in play.output
    assert fleet["a"].instances() == SPLIT and "4g" not in fleet["a"].read("/etc/migd/layouts.d/ansible.yaml")


def test_a_misspelt_setting_never_reaches_the_host(ansible, fleet):
    before = fleet["a"].read("/etc/migd/config.d/50-ansible.toml")
    for flags in [], ["--check"]:
        play = ansible.play(PLAYBOOK, fleet, *flags, code=2, migd_install=False, migd_settings={"rebot": "never"})
        assert play.failed == ["a"] and "rebot" in play.output
    assert fleet["a"].out("find /tmp -name 'migd-settings.*'") == ""
    assert fleet["a"].read("/etc/migd/config.d/50-ansible.toml") == before


def test_the_run_stops_at_the_first_failure(ansible, fleet):
    variables = SITE | {"migd_layout": "all-disabled", "migd_install": False, "migd_reboot": "never"}
    try:
        play = ansible.play(PLAYBOOK, {name: fleet[name] for name in "bc"}, code=2, **variables)
        assert play.failed == ["b"] and "needs a reboot" in play.output and "c" not in play.changed
        assert fleet["c"].instances() == SPLIT and fleet["b"].reboots() == 1
    finally:
        fleet["b"].migctl("cancel", code=None)


def test_another_users_login_holds_the_reboot(ansible, fleet):
    host = fleet["b"]
    host.run("systemd-run -p PAMName=login --uid=tester sleep infinity")
    eventually(lambda: host.out("pgrep -u tester -x sleep", check=False), "tester has logged in")
    variables = SITE | {"migd_layout": "all-disabled", "migd_install": False, "migd_reboot": "if-idle"}
    try:
        play = ansible.play(PLAYBOOK, {"b": host}, code=2, **variables)
        assert "from a login of uid 1000" in play.output and host.reboots() == 1
    finally:
        host.run("loginctl terminate-user tester; migctl cancel", check=False)


def test_a_shutdown_inhibitor_holds_the_reboot(ansible, fleet):
    host = fleet["b"]
    host.run("systemd-run --unit=backup systemd-inhibit --what=shutdown sleep infinity")
    eventually(lambda: "sleep infinity" in host.out("systemd-inhibit --list"), "the inhibitor is held")
    variables = SITE | {"migd_layout": "all-disabled", "migd_install": False, "migd_reboot": "always"}
    try:
        play = ansible.play(PLAYBOOK, {"b": host}, code=2, **variables)
        assert "shutdown is inhibited" in play.output and host.reboots() == 1
    finally:
        host.run("systemctl stop backup; migctl cancel", check=False)
