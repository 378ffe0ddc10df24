"""A test host with model servers. What they run on is learnt from the simulator, and never from migd."""

import json
import re
from contextlib import contextmanager

from host_checks import HOLD
from testhost import PROJECT, eventually

MANUAL = (PROJECT / "docs/guides/services.md").read_text()
THREE, TWO, ONE, WIDE = "3g.40gb", "2g.20gb", "1g.10gb", "1g.20gb"


def listing(path):
    """The file that the manual says to put at `path`."""
    return re.search(rf"(?s)`{re.escape(path)}`:\n\n```\w+\n(.*?)```", MANUAL)[1]


def layout(*gpus, name="serve"):
    """A file with one layout. Each GPU is a list of (profile, name, units...)."""
    entries = [
        {
            "devices": [index],
            "mig-enabled": True,
            "mig-instances": [{"profile": profile, "name": own, "units": units} for profile, own, *units in instances],
        }
        for index, instances in enumerate(gpus)
    ]
    return json.dumps({"mig-configs": {name: entries}})


class ModelHost:
    def __init__(self, host):
        self.host = host
        host.copy_in(PROJECT / "tests/services/serve-model", "/usr/local/bin/serve-model")
        host.write("/usr/local/bin/hold", HOLD, mode=0o755)
        host.write("/var/log/served", "", mode=0o666)
        self.template("model", "Type=notify\nExecStop=hold stop-%i")
        self.template("simple")

    def template(self, name, service=""):
        text = f"[Service]\nExecStart=serve-model %i\n{service}\n[Install]\nWantedBy=multi-user.target\n"
        self.host.write(f"/etc/systemd/system/{name}@.service", text)

    def save(self, *gpus):
        self.host.write("/etc/migd/layouts.d/serve.yaml", layout(*gpus))

    def start(self, *gpus):
        """Boots, enables the layout's units, and applies it."""
        self.save(*gpus)
        self.host.boot()
        self.host.run(["systemctl", "enable", *(unit for gpu in gpus for _, _, *units in gpu for unit in units)])
        return self.host.migctl("apply serve")

    def behave(self, name, profile, script):
        self.host.write(f"/etc/models/{name}/{profile}", script + "\n")

    def starts(self):
        """Every start of a model server, from every boot."""
        return [json.loads(line) for line in self.host.read("/var/log/served").splitlines()]

    def serving(self):
        """The GPU and the profile of each model server that is on a device now."""
        users = {(user["namespace"], user["pid"]) for user in self.host.machine()["users"]}
        boot, latest = self.host.boot_id(), {start["name"]: start for start in self.starts()}.values()
        live = [start for start in latest if start["boot"] == boot and (start["namespace"], start["pid"]) in users]
        return {start["name"]: places(start)[0] if len(start["devices"]) == 1 else places(start) for start in live}

    def await_serving(self, expected):
        eventually(lambda: self.serving() == expected, f"these serve, and no other: {expected}", timeout=40)

    def assert_never_astray(self, allowed):
        """`allowed` has each name's (GPU, profile) pairs."""
        assert [it for it in self.starts() if len(places(it)) != 1 or places(it)[0] not in allowed[it["name"]]] == []

    def invocations(self, units):
        ids = self.host.run(["systemctl", "show", "--value", "-p", "InvocationID", *units]).stdout.split()
        return dict(zip(units, ids, strict=True))

    def reloads(self):
        return len([line for line in self.host.journal("_PID=1") if re.match(r"Reloading\.", line["MESSAGE"])])

    @contextmanager
    def restarting(self, units, *only, reloads=0):
        """Checks that just these among `units` restart within, and how often systemd is reloaded."""
        before, reloaded = self.invocations(units), self.reloads()
        yield
        assert [unit for unit, now in self.invocations(units).items() if now != before[unit]] == list(only)
        assert self.reloads() - reloaded == reloads

    def files(self):
        """The names that have an environment file."""
        found = self.host.out("ls /run/migd/instances 2>/dev/null || true").split()
        return {file.removesuffix(".env") for file in found if file.endswith(".env")}


def places(start):
    return [(device["gpu"], device["profile"]) for device in start["devices"]]


def reply(printed):
    """The JSON in what `busctl -j call` has printed."""
    return json.loads(json.loads(printed)["data"][0])
