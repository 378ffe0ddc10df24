"""The files and commands of docs/guides/services.md, and the user data of docs/guides/images.md."""

import re

from host_checks import failed_units
from model_host import MANUAL, ONE, THREE, TWO, listing
from testhost import PROJECT, TOOLS

UNIT = "/etc/systemd/system/model@.service"
IMAGES = (PROJECT / "docs/guides/images.md").read_text()
OWN = {"chat": (0, THREE), "asr": (0, TWO)}
# With no other datasource, cloud-init asks no metadata service. Its other modules need disks or a network.
CLOUD_SETTINGS = """datasource_list: [NoCloud]
network: {config: disabled}
cloud_init_modules: [write-files]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts-user]
"""


def test_the_commands(models):
    site = models()
    host = site.host
    for path in (UNIT, "/etc/migd/layouts.d/serve.yaml"):
        host.write(path, listing(path))
    host.boot()
    commands = re.findall(r"(?m)^    (sudo )?((?:migctl|systemctl) .*)", MANUAL)
    printed = "".join(host.out(command, user=None if sudo else "tester") for sudo, command in commands)
    assert len(commands) >= 7 and "MIG-" in printed
    assert site.serving() == OWN | {"asr": (0, ONE)}


def test_a_first_boot_that_cloud_init_sets_up(models):
    site = models()
    host = site.host
    host.layers.append(TOOLS / "cloud-init")
    host.write("/etc/cloud/cloud.cfg.d/99-test.cfg", CLOUD_SETTINGS)
    host.write("/var/lib/cloud/seed/nocloud/meta-data", "instance-id: first\n")
    host.write("/var/lib/cloud/seed/nocloud/user-data", re.search(r"(?s)#cloud-config\n.*?(?=```)", IMAGES)[0])
    host.write(UNIT, listing(UNIT))
    # migd comes late, so that it finds that service on a GPU that is not yet its own.
    host.write("/etc/systemd/system/migd.service.d/late.conf", "[Unit]\nAfter=model@chat.service\n")
    # As the package's scripts would. The image has one of the two services enabled already.
    stages = [f"cloud-{stage}.service" for stage in ("init-local", "init", "config", "final")]
    links = [("cloud-init", stage, f"/lib/systemd/system/{stage}") for stage in stages]
    for target, unit, file in [*links, ("multi-user", "model@chat.service", UNIT)]:
        wants = host.disk / f"etc/systemd/system/{target}.target.wants"
        wants.mkdir(exist_ok=True)
        (wants / unit).symlink_to(file)

    host.boot()
    assert "DataSourceNoCloud" in host.read("/run/cloud-init/result.json")
    site.await_serving(OWN)
    host.migctl("wait --serving --timeout 30s")
    assert failed_units(host) == []
    assert [len(start["devices"]) for start in site.starts() if start["name"] == "chat"] == [0, 1]
