"""Runs the `console` blocks of a page of the manual on a test host, and compares what they print.

`MIGD_UPDATE_MANUAL=1` writes what they print into the page instead. A line `...` in a page stands for any lines.
"""

import os
import re

from testhost import PROJECT

BLOCK = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
# What differs from run to run: dates, durations and process ids.
VARYING = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?|\b\d+(\.\d+)?m?s\b|PID \d+")
# A terminal gets a bar in place of these lines, and a quick phase may get no line.
PROGRESS = re.compile(r"(?m)^job \d+: [a-z-]+\n")


def words(text):
    """Only the words count, because a longer duration moves columns and line breaks."""
    return " ".join(VARYING.sub("*", text).split())


def agrees(shown, printed):
    parts = re.split(r"(?m)^\.\.\.$", shown)
    return re.fullmatch(".*".join(re.escape(words(part)) for part in parts), words(printed))


class Page:
    def __init__(self, name):
        self.path = PROJECT / "docs" / name
        self.done = 0

    def blocks(self):
        return list(BLOCK.finditer(self.path.read_text()))

    def run_until(self, host, phrase=None):
        """Runs the next blocks: those above a phrase of the page, or all that are left."""
        while self.done < len(self.blocks()):
            text, block = self.path.read_text(), self.blocks()[self.done]
            if phrase and block.start() > text.index(phrase):
                return
            steps = re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", block.group())
            ran = "".join(f"$ {command}\n{self.output(host, command, shown)}" for command, shown in steps)
            if os.environ.get("MIGD_UPDATE_MANUAL"):
                self.path.write_text(text[: block.start()] + ran + text[block.end() :])
            else:
                assert ran == block.group(), f"{self.path.name} is out of date; MIGD_UPDATE_MANUAL=1 rewrites it"
            self.done += 1

    def save_listings(self, host):
        """Writes each file that the page lists under a comment with its name."""
        for text, name in re.findall(r"(?s)```\w+\n(# (\S+)\n.*?)```", self.path.read_text()):
            host.write(f"/home/tester/{name}", text)

    @staticmethod
    def output(host, command, shown):
        """What the page shows, if that is what the command prints. A test host has no sudo, so root stands in."""
        user = None if command.startswith("sudo ") else "tester"
        script = f"cd /home/tester && exec 2>&1 && {command.removeprefix('sudo ')}"
        printed = PROGRESS.sub("", host.run(script, user=user, check=False).stdout)
        return shown if agrees(shown, printed) else printed
