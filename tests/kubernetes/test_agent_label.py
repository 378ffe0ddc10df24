"""What the daemon knows of the label that the agent follows."""

import json
import signal

from gpu_machine import OWN_PIDS
from testhost import eventually


def followed(machine):
    """The Node, the label's value and the PID in the daemon's record, or None."""
    try:
        label = json.loads((machine.root / "run/migd/followed-label.json").read_text())["label"]
    except FileNotFoundError:
        return None
    return label["node"], label["layout"], label["process"]["pid"]


def test_the_daemon_knows_the_label_for_as_long_as_the_agent_follows_it(node, machine):
    machine.start()
    assert followed(machine) is None
    for layout in "all-3g.40gb", "all-7g.80gb":
        node.ask(layout)
        node.await_success(layout)
        assert followed(machine) == (node.name, layout, machine.agent.pid)
    node.ask(None)
    eventually(lambda: followed(machine) is None, "the label is withdrawn")

    node.ask("all-7g.80gb")
    record = eventually(lambda: followed(machine), "the label is followed again")
    machine.daemon.kill()
    machine.daemon.wait()
    assert followed(machine) == record
    (machine.root / "run/migd/followed-label.json").unlink()
    machine.start_daemon()
    eventually(lambda: followed(machine) == record, "the agent tells the new daemon")

    machine.stop_agent(signal.SIGKILL)
    eventually(lambda: followed(machine) is None, "the record goes with the agent")


def test_the_record_names_the_daemon_where_that_cannot_see_the_agent(node, machine):
    machine.start_daemon(wrapper=OWN_PIDS)
    machine.start_agent()
    node.ask("all-disabled")
    _, layout, pid = eventually(lambda: followed(machine), "the label is followed")
    # The daemon is its namespace's init, or the child of that.
    assert layout == "all-disabled" and pid < 10
