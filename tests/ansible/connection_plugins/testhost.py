"""Lets Ansible reach a test host, which has no network, through testhost.sh."""

import subprocess
from pathlib import Path

from ansible.errors import AnsibleConnectionFailure
from ansible.plugins.connection import ConnectionBase

DOCUMENTATION = """
name: testhost
short_description: Run in a disposable test host
description: The host's name for testhost.sh is its ansible_host.
author: The migd project
options:
  remote_addr:
    description: The test host's name.
    vars: [{name: ansible_host}]
"""

SCRIPT = Path(__file__).resolve().parents[2] / "testhost.sh"


class Connection(ConnectionBase):
    transport = "testhost"
    has_pipelining = True

    def _connect(self):
        self._connected = True
        return self

    def close(self):
        self._connected = False

    def inside(self, *words, data=b""):
        done = subprocess.run([SCRIPT, "exec", self.get_option("remote_addr"), *words], input=data, capture_output=True)
        if done.stderr.startswith((b"testhost:", b"nsenter:")):
            raise AnsibleConnectionFailure(done.stderr.decode())
        return done

    def exec_command(self, cmd, in_data=None, sudoable=True):
        done = self.inside("sh", "-c", cmd, data=in_data or b"")
        return done.returncode, done.stdout, done.stderr

    def put_file(self, in_path, out_path):
        self.inside("sh", "-c", 'cat >"$0"', out_path, data=Path(in_path).read_bytes()).check_returncode()

    def fetch_file(self, in_path, out_path):
        done = self.inside("cat", in_path)
        done.check_returncode()
        Path(out_path).write_bytes(done.stdout)
