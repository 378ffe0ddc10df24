"""How units are bound and unbound, and who may do that."""

import json
import re

from host_checks import allow, failed_units, message, untouched
from model_host import ONE, THREE, TWO, layout

BOTH = [("3g", "chat", "model@chat"), ("2g", "asr", "model@asr")]
OWN = {"chat": (0, THREE), "asr": (0, TWO)}
UNITS = ["model@chat", "model@asr"]


def test_the_units_of_a_name_that_has_gone_stay_down(models):
    site = models("H100-80GB")
    host = site.host
    site.start(BOTH)
    with site.restarting(["model@chat"], reloads=1):
        assert "stays down" in host.migctl("remove asr")["warnings"][0]
    host.reboot()
    assert host.run("systemctl start model@asr", check=False).returncode
    assert (site.serving(), len(site.starts()), failed_units(host)) == ({"chat": OWN["chat"]}, 3, [])
    assert "systemctl disable model@asr.service" in host.out("migctl doctor", check=False)
    host.migctl("wait --serving --timeout 10s")

    host.migctl("apply serve")
    assert site.serving() == OWN

    # Once it is disabled it is the administrator's again, who here gives it a device by hand.
    host.migctl("remove asr")
    host.migctl("add 1g")
    bind_by_hand(host, "model@asr", ONE)
    host.run("systemctl disable model@asr && systemctl start model@asr")
    assert site.serving() == OWN | {"asr": (0, ONE)}


def bind_by_hand(host, unit, profile, nth=0):
    uuid = re.findall(rf"MIG {profile} .*UUID: (\S+)\)", host.out("nvidia-smi -L"))[nth]
    host.write(
        f"/etc/systemd/system/{unit}.service.d/gpu.conf", f"[Service]\nEnvironment=CUDA_VISIBLE_DEVICES={uuid}\n"
    )


def test_naming_what_runs_and_forgetting_it_restart_nothing(models):
    site = models("H100-80GB")
    host = site.host
    host.boot()
    host.migctl("apply 2g:3")
    bind_by_hand(host, "model@chat", TWO, 2)
    bind_by_hand(host, "model@asr", TWO, 0)
    host.run("systemctl enable --now model@chat model@asr")
    site.save([("2g", "spare"), ("2g", "chat", "model@chat"), ("2g", "asr", "model@asr")])
    changes, places = host.changes(), {start["name"]: start["devices"] for start in site.starts()}

    with site.restarting(UNITS, reloads=1):
        host.migctl("apply serve")
    host.run("rm -r /etc/systemd/system/model@*.d")
    assert host.changes() == changes
    host.reboot()
    assert {start["name"]: start["devices"] for start in site.starts()[2:]} == places

    with site.restarting(UNITS, reloads=1):
        host.migctl("forget")
    assert (host.show("model@chat", "DropInPaths"), site.files(), len(site.serving())) == ("", set(), 2)


def test_a_restore_leaves_the_services_whose_instance_stays(models):
    site = models("H100-80GB")
    host = site.host
    site.start(BOTH)
    host.run("migctl checkpoint -f /run/before.json && ln -s /usr/bin/migctl /run/nvidia-mig-parted")
    for program in ("/run/nvidia-mig-parted", "migctl"):
        with site.restarting(UNITS):
            host.migctl("add 1g")
            host.run(f"{program} restore -f /run/before.json")
        assert (host.instances(), site.serving(), site.files()) == ([[TWO, THREE]], OWN, set(OWN))


def test_binding_a_unit_takes_the_right_to_manage_units(models):
    site = models("H100-80GB")
    host = site.host
    site.save(BOTH)
    host.write("/opt/own.json", layout(BOTH))
    host.boot()
    host.run("systemctl enable model@chat model@asr")
    allow(host, "apply")
    with untouched(host):
        for arguments in ("apply -f /opt/own.json", "add 1g --gpu 0 --name chat --unit model@chat"):
            assert "manage-units" in message(host.migctl(arguments, code=7, user="tester"))
    host.migctl("apply serve", user="tester")
    host.migctl("add 1g --name spare", user="tester")
    assert site.serving() == OWN

    rights = json.dumps(["org.nvidia.mig1.apply", "org.freedesktop.systemd1.manage-units"])
    host.set_polkit_rule(f"if ({rights}.indexOf(action.id) >= 0) return polkit.Result.YES;")
    host.migctl("apply -f /opt/own.json", user="tester")
    assert site.files() == set(OWN)
