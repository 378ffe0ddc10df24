"""The collection's form, and its modules on one host."""

import json
import re
import subprocess
import tarfile
from pathlib import Path

from testhost import PROJECT, eventually

# These install their tools from the internet.
ONLINE_CHECKS = "ansible-doc changelog import pep8 pslint pylint runtime-metadata validate-modules yamllint".split()


def test_sanity_checks_that_run_offline(ansible):
    skips = [f"--skip-test={name}" for name in ONLINE_CHECKS]
    python = ".".join(ansible.about["python version"].split(".")[:2])
    ansible.tool("ansible-test", "sanity", "--local", f"--python={python}", *skips, cwd=ansible.collection)


def test_documentation_agrees_with_the_options(ansible):
    """Runs the validator behind validate-modules on Ansible's own Python, which needs no download."""
    python = ansible.about["python version"].rsplit("(", 1)[1].rstrip(")")
    validator = Path(ansible.about["ansible python module location"]).parent / "ansible_test/_util/controller/sanity"
    modules = ["plugins/modules/layout.py", "plugins/modules/mig_facts.py"]
    arguments = ["--arg-spec", "--collection=ansible_collections/migd/mig", *modules]
    report = ansible.tool(
        python, validator / "validate-modules/validate.py", *arguments, cwd=ansible.collection, code=None
    )
    found = {(line.split(":")[0], "validate-modules:" + line.split()[1][1:]) for line in report.splitlines()}
    excused = (ansible.collection / "tests/sanity/ignore-2.14.txt").read_text().splitlines()
    assert found == {tuple(line.split()[:2]) for line in excused}, report


def test_modules(ansible, hosts):
    host = hosts("2xH100-80GB,A30-24GB")
    host.sim("mode 1 on", "create 1 7g.80gb", "busy 1 at=0 pid=4000123")
    gpus = host.migctl("status")["gpus"]
    ansible.play(Path(__file__).with_name("modules.yml"), {"a": host}, address=gpus[0]["address"], uuid=gpus[2]["uuid"])
    assert host.instances() == [["1g.10gb", "3g.40gb"], ["7g.80gb"], ["2g.12gb"] * 2]


def test_check_mode_of_the_role_plans_with_the_new_settings(ansible, hosts):
    host = hosts("H100-80GB")
    host.sim("mode 0 on", "create 0 7g.80gb")
    host.stand_in("trainer.service", command="simctl run 0 at=0")
    eventually(lambda: "trainer.service" in host.out("migctl --json status"), "the trainer is on the GPU")
    variables = {"migd_install": False, "migd_layout": "all-3g"}

    def play(*flags, **more):
        return ansible.play("migd.mig.rolling", {"a": host}, "--diff", *flags, **variables, **more).output

    # This is what YAML makes of an unquoted 0000:00:04.0, here in a layout that the run does not apply.
    unquoted = {"night": [{"devices": [0, 4.0], "mig-enabled": False}]}
    assert "number 4.0; put the address in quotes" in play(code=2, migd_layouts=unquoted)
    assert "in use by" in play("--check", code=2)
    # The trainer is in the way only until these settings make it a client.
    settings = {"clients": {"extend-stop": ["trainer.service"]}}
    foretold = play("--check", migd_settings=settings)
    assert host.instances() == [["7g.80gb"]] and not host.exists("/etc/migd/config.d/50-ansible.toml")
    # A kubelet that cannot be asked refuses the change, unless it is forced.
    host.write("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint", "{")
    done = play(migd_settings=settings, migd_force=True)
    assert "force overrides this" in done
    changes = [re.findall(r"^[-+](?:GPU|trainer).*", output, re.MULTILINE) for output in (foretold, done)]
    assert changes[0] == changes[1] and "+trainer.service: stopped for the change" in changes[0]
    assert host.instances() == [["3g.40gb"] * 2] and host.out("find /tmp -name 'migd-settings.*'") == ""


def test_the_build_names_the_repository_that_it_is_given(ansible, tmp_path):
    def build(address):
        env = ansible.env | {"MIGD_REPOSITORY": address}
        return subprocess.run([PROJECT / "ansible/build", tmp_path], env=env, capture_output=True, text=True)

    assert "must be an http or https address" in build("git@example.org:migd").stderr
    assert build("https://example.org/migd#main").returncode == 0
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        manifest = json.load(archive.extractfile("MANIFEST.json"))
    assert manifest["collection_info"]["repository"] == "https://example.org/migd#main"
