"""The collection's form, and its modules on one host."""

from pathlib import Path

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
    assert host.instances() == [["1g.10gb", "3g.40gb"], ["7g.80gb"], ["4g.24gb"]]
