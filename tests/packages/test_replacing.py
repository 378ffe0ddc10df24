"""migd-mig-parted in place of nvidia-mig-manager."""

FOLDER = "/etc/nvidia-mig-manager"
OVERRIDE = "/etc/systemd/system/nvidia-mig-manager.service.d/override.conf"
NAMES = {"after-service.service": "nvidia-mig-manager.service", "after-target.service": "nvidia-gpu-reset.target"}


def test_scripts_and_units_keep_working_after_the_swap(bare_host, manager):
    host = bare_host()
    manager.install(host, "old")
    host.run(f"sed -i s/all-disabled/all-3g.40gb/ {OVERRIDE}")
    host.sim("create all 3g.40gb,3g.40gb")
    manager.install(host)

    assert "migctl migrate" in manager.swap(host)
    assert not host.exists(f"{FOLDER}/service.sh")
    assert host.exists(f"{FOLDER}/config.yaml") and host.exists(f"{FOLDER}/hooks.yaml")
    host.run("migctl migrate")
    assert host.changes() == []
    assert "migctl migrate" not in manager.install(host, "mig-parted", release=2)

    # Purging the old deb deletes config.yaml and the links that enabled its unit.
    host.run("dpkg --purge nvidia-mig-manager")
    for unit, name in NAMES.items():
        host.stand_in(unit, unit=f"After={name}")
    host.stand_in("strict.service", unit="Requires=nvidia-mig-manager.service\nAfter=nvidia-mig-manager.service")
    host.sim("delays create-gi=0.1")
    host.reboot()
    assert host.out("systemctl is-system-running") == "running"
    assert host.instances() == [["3g.40gb"] * 2] * 2
    for unit in [*NAMES, "strict.service"]:
        assert host.events(unit)[-1].time > host.changes()[-1]["ended"], unit

    host.sim("delays none")
    assert host.exists(f"{FOLDER}/config.yaml")
    host.run(f"nvidia-mig-parted apply -f {FOLDER}/config.yaml -c all-1g.10gb -k {FOLDER}/hooks.yaml")
    assert host.migctl("status")["layout"] == "all-1g.10gb"
    host.run(["sh", "-lc", "nvidia-mig-parted assert -c all-1g.10gb && nvidia-mig-parted checkpoint"])


def test_an_edited_file_outlives_an_upgrade_and_a_removal(bare_host, manager):
    host = bare_host()
    manager.install(host)
    assert "migctl migrate" not in manager.install(host, "mig-parted")
    host.write(f"{FOLDER}/config.yaml", "ours")
    manager.install(host, "mig-parted", release=2)
    assert host.out(f"ls {FOLDER}").split() == ["config.yaml", "hooks.yaml"]

    manager.remove(host, "migd-mig-parted")
    assert host.out(f"ls {FOLDER}; cat {FOLDER}/*").split() == ["config.yaml", "ours"]
    assert not host.exists("/usr/bin/nvidia-mig-parted")
