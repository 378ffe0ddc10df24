"""Install, upgrade and removal, by dpkg and by rpm, on hosts with real systemd."""

from testhost import DRIVER_ROOT, PROJECT, eventually

AGENT = "mig-node-agent.service"
UNITS = "migd.service mig-ready.service"
LARGE = [["3g.40gb"] * 2] * 2
RESEARCH = [
    *[["7g.80gb"]] * 4,
    ["3g.40gb"] * 2,
    ["2g.20gb"] * 3,
    ["2g.20gb", "2g.20gb", "3g.40gb"],
    ["1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"],
]


def start_slow_agent(host):
    """Runs the agent's unit with a program that ends only once /run/undone exists, like an agent in a change."""
    script = "trap 'until test -e /run/undone; do sleep 0.1; done; exit' TERM\ntouch /run/agent-ready\n"
    host.write("/srv/agent", script + "while :; do sleep 1; done\n")
    host.write(f"/etc/systemd/system/{AGENT}.d/slow.conf", "[Service]\nExecStart=\nExecStart=/bin/sh /srv/agent\n")
    host.run(f"systemctl daemon-reload; systemctl enable --now {AGENT}")
    eventually(lambda: host.exists("/run/agent-ready"), "the agent runs")


def let_agent_stop(host):
    eventually(lambda: host.show(AGENT, "ActiveState") == "deactivating", "the agent is told to stop")
    host.run("touch /run/undone")


def test_installing_and_booting_leave_handmade_instances_alone(bare_host, manager):
    host = bare_host("2xA100-80GB")
    host.sim("create 0 3g.40gb")
    host.configure('layout = "all-1g.10gb"')
    kubelet = host.show("kubelet", "MainPID")

    manager.install(host)
    assert host.out(f"systemctl is-enabled {UNITS}").split() == ["enabled"] * 2
    assert host.active("migd")
    assert host.read("/usr/share/doc/migd/CHANGELOG.md") == (PROJECT / "CHANGELOG.md").read_text()
    assert "mig-ready.service" in host.show("kubelet", "After")
    host.run("migctl wait")
    assert host.changes() == []
    assert host.instances() == [["3g.40gb"], []]
    assert host.show("kubelet", "MainPID") == kubelet

    host.configure("")
    host.reboot()
    assert host.active("mig-ready") and host.active("kubelet")
    assert host.changes() == []
    assert host.machine()["gpus"][0]["enabled"]


def test_a_host_without_a_driver_installs_and_boots(bare_host, manager):
    host = bare_host(None)
    # A minimal Debian has no procps, and so no kill program.
    host.run("rm /bin/kill")
    manager.install(host)
    host.run("systemctl reload migd")
    assert host.active("migd")
    host.reboot()
    assert host.out("systemctl is-system-running") == "running"
    assert host.active("migd") and host.active("mig-ready") and host.active("kubelet")


def test_an_upgrade_keeps_the_choice_the_settings_and_every_client(bare_host, manager):
    host = bare_host()
    manager.install(host)
    host.migctl("apply all-3g.40gb")
    host.run("echo '# ours' >>/etc/migd/config.toml")
    host.stand_in("strict.service", unit="Requires=mig-ready.service\nAfter=mig-ready.service")

    def kept():
        pids = [host.show(unit, "MainPID") for unit in ("kubelet", "strict")]
        files = host.out("cat /etc/migd/config.toml /etc/migd/selected.toml")
        return pids, files, host.changes(), host.out(f"systemctl is-enabled {UNITS}")

    start_slow_agent(host)
    before, daemon, agent = kept(), host.show("migd", "MainPID"), host.show(AGENT, "MainPID")
    manager.install(host, release=2)
    let_agent_stop(host)
    eventually(lambda: host.show(AGENT, "MainPID") not in (agent, "0"), "the agent has restarted")
    host.run(f"systemctl disable --now {AGENT}")
    assert host.show("migd", "MainPID") not in (daemon, "0")
    assert host.migctl("wait")["layout"] == "all-3g.40gb"
    assert kept() == before

    host.reboot()
    assert host.instances() == LARGE

    host.run(f"systemctl disable --now {UNITS}")
    manager.install(host, release=2)
    assert host.out(f"systemctl is-enabled {UNITS}", check=False).split() == ["disabled"] * 2
    assert not host.active("migd") and not host.active(AGENT)


def test_removal_leaves_the_instances_and_clients_still_start(bare_host, manager):
    host = bare_host()
    manager.install(host)
    host.configure('[boot]\non-failure = "hold-clients"')
    host.migctl("apply all-3g.40gb")
    kubelet = host.show("kubelet", "MainPID")
    start_slow_agent(host)

    manager.remove(host)
    let_agent_stop(host)
    eventually(lambda: host.show(AGENT, "MainPID") == "0", "the agent has stopped")
    host.run(f"rm -r /etc/systemd/system/{AGENT}.d")
    assert not host.active("migd") and not host.exists("/usr/bin/migd")
    assert host.instances() == LARGE
    assert host.show("kubelet", "MainPID") == kubelet
    assert "mig-ready.service" not in host.show("kubelet", "After")
    host.run("systemctl restart kubelet")
    host.reboot()
    assert host.out("systemctl is-system-running") == "running"
    assert host.active("kubelet")

    manager.install(host)
    assert host.out(f"systemctl is-enabled {UNITS}").split() == ["enabled"] * 2
    assert host.migctl("wait", code=1)["state"] == "drifted"
    host.reboot()
    assert host.instances() == LARGE


def test_the_device_filter_outlasts_an_upgrade_and_goes_with_the_package(hosts, package_layer, manager):
    host = hosts("H100", migd=False, driver_root=True, boot=False)
    host.layers.append(package_layer)
    host.boot()
    host.sim("caps")
    manager.install(host)
    assert "polkit" in host.out("dpkg-query -Wf '${Recommends}' migd || rpm -q --recommends migd")
    host.run("migctl apply all-on-demand && migctl acquire 1g --name infer")

    def readable():
        return host.out(f"find {DRIVER_ROOT}/dev/nvidia-caps -type c -readable", user="tester").split()

    manager.install(host, release=2)
    assert readable() == []
    manager.remove(host)
    assert len(readable()) == 2


def test_a_config_map_sent_by_busctl_outlasts_a_reboot_and_a_purge_leaves_nothing_else(bare_host):
    host = bare_host("8xA100-80GB")
    host.run("apt-get install -y /srv/packages/migd*-1_*.deb")
    call = "busctl --timeout=120 call org.nvidia.Mig1 /org/nvidia/Mig1 org.nvidia.Mig1 Apply sa{sv} research 2"
    document = (PROJECT / "tests/fixtures/dgx-configmap.yaml").read_text()
    host.run([*call.split(), "document", "s", document, "wait", "b", "true"])
    assert host.instances() == RESEARCH
    placements, changes = host.placements(), len(host.changes())

    host.reboot()
    status = host.migctl("wait")
    assert (status["state"], status["layout"]) == ("ready", "research")
    assert host.placements() == placements and len(host.changes()) > changes
    assert host.events("kubelet.service")[-1].time > host.changes()[-1]["ended"]

    host.run(f"systemctl enable {AGENT}")
    host.run("dpkg --purge migd-mig-parted migd")
    parts = ["migd", "mig-ready", "mig-node-agent", "nvidia-mig", "nvidia.Mig1"]
    names = " -o ".join(f"-iname '*{part}*'" for part in parts)
    assert host.out(f"find /etc /usr/bin /usr/lib /usr/share /var/lib {names}") == ""
    assert host.instances() == RESEARCH
