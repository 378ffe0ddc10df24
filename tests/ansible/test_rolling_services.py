"""Named instances and their services, through the role and the modules."""

import time
from pathlib import Path

PLAYBOOK = "migd.mig.rolling"


def serve(profile):
    instances = [{"profile": profile, "name": "chat", "units": ["chat"]}, {"profile": "1g", "name": "spare"}]
    layouts = {"serve": [{"devices": [0], "mig-enabled": True, "mig-instances": instances}]}
    return {"migd_install": False, "migd_layout": "serve", "migd_layouts": layouts}


def test_the_rolling_playbook_halts_at_a_host_that_does_not_serve(ansible, hosts):
    fleet = {name: hosts("2xH100-80GB", boot=False) for name in "ab"}
    for host in fleet.values():
        # Its model needs a 3g.
        host.stand_in("chat.service", service="ExecStartPre=sh -c 'nvidia-smi -L | grep -q 3g.40gb'")
        host.stand_in("idle.service", start=False)
        host.stand_in("large.service", command="false")
        host.boot()
    a, b = fleet.values()

    play = ansible.play(PLAYBOOK, fleet, "--diff", migd_serial=2, **serve("3g"))
    assert "+name chat: new" in play.output and "+chat.service: started on its instance" in play.output
    assert a.active("chat.service") and b.active("chat.service")
    since = time.monotonic()

    play = ansible.play(PLAYBOOK, fleet, code=2, **serve("2g"))
    assert play.failed == ["a"] and "b" not in play.changed
    assert "rolled-back: chat.service did not come up" in play.output
    assert a.instances()[0] == ["1g.10gb", "3g.40gb"] and a.active("chat.service")

    ansible.play(Path(__file__).with_name("services.yml"), {"a": a})
    a.migctl("forget --gpu 1")
    a.migctl("apply -f -", input=b.read("/etc/migd/layouts.d/ansible.yaml"))

    a.run("systemctl stop chat")
    last_job = a.migctl("status")["last_job"]["id"]
    play = ansible.play(PLAYBOOK, fleet, code=2, migd_serving_timeout=1, **serve("3g"))
    assert play.failed == ["a"] and "b" not in play.changed
    assert "chat.service on chat is stopped" in play.output
    assert not any(job["changed"] for job in a.migctl("history")["jobs"] if job["id"] > last_job)
    assert b.events("chat.service", since) == [] and b.instances()[0] == ["1g.10gb", "3g.40gb"]
