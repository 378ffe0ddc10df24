"""migctl's questions, on a real terminal of a test host: whether to reboot, and polkit's password."""

import os
import re
import select
import shlex
import subprocess

from testhost import DEADLINE, eventually


class Terminal:
    def __init__(self, host, command, user=None):
        words = ["script", "-qec", command, "/dev/null"]
        # polkit prompts only within a login session.
        words = host.command(["runuser", "-l", user, "-c", shlex.join(words)] if user else words)
        self.process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        host.spawned.append(self.process)
        self.screen = ""

    def answer(self, question, keys):
        while question not in self.screen:
            assert select.select([self.process.stdout], [], [], DEADLINE)[0], self.screen
            text = os.read(self.process.stdout.fileno(), 4096)
            assert text, f"no {question!r} in {self.screen}"
            self.screen += text.decode(errors="replace")
        self.process.stdin.write(keys.encode())
        return self

    def end(self):
        code = self.process.wait(DEADLINE)
        self.screen += self.process.stdout.read().decode(errors="replace")
        self.process.stdin = None
        return code


def test_a_terminal_is_asked_before_a_reboot(hosts):
    host = hosts("A100-80GB")
    host.sim("passthrough 0")
    boot = host.boot_id()
    for keys in ["\n", "\x03"]:
        assert Terminal(host, "exec migctl apply all-3g").answer("[y/N]", keys).end() == 5
        assert host.migctl("status", code=1)["state"] == "reboot-required"
    assert host.boot_id() == boot

    Terminal(host, "exec migctl apply all-3g").answer("[y/N]", "y\n").end()
    eventually(host.reboots, "the host reboots")
    host.wait_boot(boot)
    assert host.migctl("wait")["state"] == "ready"
    assert host.instances() == [["3g.40gb", "3g.40gb"]]


def test_no_question_is_put_where_the_settings_forbid_a_reboot(hosts):
    host = hosts("A100-80GB", boot=False)
    host.configure('reboot = "never"')
    host.boot()
    host.sim("passthrough 0")
    terminal = Terminal(host, "migctl apply all-3g")
    assert terminal.end() == 5
    assert "[y/N]" not in terminal.screen


def test_polkit_asks_an_ordinary_user_for_a_password(hosts):
    host = hosts("H100-80GB")
    host.run("usermod -aG sudo tester && echo tester:swordfish | chpasswd")
    refused = Terminal(host, "migctl --no-ask-password apply all-7g", user="tester")
    assert refused.end() == 7 and "Password" not in refused.screen

    asked = Terminal(host, "migctl apply all-7g", user="tester").answer("Password", "")
    # The prompt comes before the agent turns echo off, which discards what was typed.
    modes = 'stty -a -F "/dev/$(ps -C pkttyagent -o tty=)"'
    eventually(lambda: "-echo" in host.out(modes).split(), "echo is off")
    assert asked.answer("Password", "swordfish\n").end() == 0, asked.screen
    assert host.instances() == [["7g.80gb"]]
    eventually(lambda: host.run("pgrep -r RSD pkttyagent", check=False).returncode, "the agent has left")


def test_top_redraws_for_any_user_and_leaves_the_terminal_as_it_was(hosts):
    host = hosts("H100-80GB")
    host.migctl("apply all-3g")
    terminal = Terminal(host, "stty rows 24 cols 80; stty -g; TERM=xterm migctl top -d 200ms; stty -g", user="tester")
    terminal.answer("q quits", "")
    assert " 4321 " not in terminal.screen
    host.sim("busy 0 at=0 memory-mib=4321")
    terminal.answer(" 4321 ", "")
    host.sim("idle 0")
    host.migctl("apply all-7g")
    assert terminal.answer("7g.80gb", "q").end() == 0
    before, after = re.findall(r"(?:[0-9a-f]+:){20,}[0-9a-f]+", terminal.screen.replace("\x1b", " "))
    assert before == after and terminal.screen.rindex("\x1b[?25h") > terminal.screen.rindex("\x1b[?25l")
