"""The collection as users get it: built, then installed by ansible-galaxy."""

import json
import os
import re
import subprocess
from functools import cached_property

from testhost import PROJECT, checked


class Ansible:
    def __init__(self, folder):
        self.folder = folder
        self.collection = folder / "ansible_collections/migd/mig"
        self.env = os.environ | {
            "LC_ALL": "C.UTF-8",
            "ANSIBLE_HOME": str(folder / "home"),
            "ANSIBLE_COLLECTIONS_PATH": str(folder),
            "ANSIBLE_COLLECTIONS_SCAN_SYS_PATH": "false",
            "ANSIBLE_CONNECTION_PLUGINS": str(PROJECT / "tests/ansible/connection_plugins"),
            "ANSIBLE_PIPELINING": "true",
            "ANSIBLE_NOCOLOR": "true",
        }
        checked([PROJECT / "ansible/build", folder], env=self.env)
        self.tool("ansible-galaxy", "collection", "install", "-p", folder, *folder.glob("migd-mig-*.tar.gz"))

    @cached_property
    def about(self):
        return dict(line.strip().split(" = ") for line in self.tool("ansible", "--version").splitlines()[1:])

    def tool(self, *command, code=0, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, env=self.env, text=True, timeout=600, **pipes, **options)
        assert code in (None, done.returncode), done.stdout
        return done.stdout

    def play(self, playbook, hosts, *flags, code=0, **variables):
        """`hosts` maps inventory names to test hosts."""
        common = {"ansible_connection": "testhost", "ansible_python_interpreter": "/usr/bin/python3"}
        # The connection is root's already, and the hosts have no sudo.
        common["ansible_become"] = False
        members = {name: {"ansible_host": host.name} for name, host in hosts.items()}
        inventory = self.folder / "inventory.json"
        inventory.write_text(json.dumps({"all": {"hosts": members, "vars": common | variables}}))
        return Play(self.tool("ansible-playbook", "-i", inventory, playbook, *flags, code=code))


class Play:
    def __init__(self, output):
        self.output = output
        rows = re.findall(r"^(\S+) +: ok=\d+ +changed=(\d+) +unreachable=0 +failed=(\d+)", output, re.MULTILINE)
        self.changed = {name: int(changed) for name, changed, _ in rows}
        self.failed = [name for name, _, failed in rows if int(failed)]
