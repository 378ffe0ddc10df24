"""One change through each way in, for the tests of what must be refused whichever way it comes."""

import json

LAYOUT_FILE = "/srv/change.yaml"


def refusals(host, ansible, gpu, devices, small_change, without=None):
    """Asks for `devices` on one GPU through migctl, `--direct`, the drop-in and Ansible, and asks for a small change.

    Each must be refused with exit 3 and change no GPU. Returns what each said, by way in. The drop-in stops no
    unit unless it is given hooks, so a test of what a stop would harm goes `without` it.
    """
    entries = [{"devices": [gpu], "mig-enabled": True, "mig-devices": devices}]
    host.write(LAYOUT_FILE, json.dumps({"version": "v1", "mig-configs": {"change": entries}}))
    host.run("ln -sf /usr/bin/migctl /usr/local/bin/nvidia-mig-parted")
    changes, said = host.changes(), {}
    for way, arguments in {
        "apply": f"apply -f {LAYOUT_FILE}",
        "small change": small_change,
        "direct": f"--direct apply -f {LAYOUT_FILE}",
    }.items():
        said[way] = host.migctl(arguments, code=3)["error"]["message"]

    if without != "drop-in":
        dropped_in = host.run(f"nvidia-mig-parted apply -f {LAYOUT_FILE} -c change", check=False)
        said["drop-in"] = dropped_in.stderr if dropped_in.returncode else None

    playbook = ansible.folder / "change.yml"
    task = {"migd.mig.layout": {"name": "change", "entries": entries}}
    playbook.write_text(json.dumps([{"hosts": "all", "gather_facts": False, "tasks": [task]}]))
    said["ansible"] = ansible.play(playbook, {"node": host}, code=2).output
    assert host.changes() == changes
    return said


def assert_all_say(said, *words):
    for way, text in said.items():
        assert text and all(word in text for word in words), f"{way}: {text}"
