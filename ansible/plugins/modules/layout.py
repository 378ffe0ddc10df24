#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

DOCUMENTATION = r"""
module: layout
short_description: Give NVIDIA GPUs a MIG layout
version_added: 0.1.0
description:
  - Applies a layout through migd, which changes only what differs, verifies it and brings it back at every boot.
  - Never reboots. Where only a reboot can change the MIG mode, the task succeeds with C(reboot_required), and migd
    finishes the layout at the next boot.
  - A service that the layout binds and that does not come up fails the task. If it ran before, migd rolls back.
  - Check mode asks migd for its plan, and fails where the plan shows that an apply would be refused.
author: The migd project (!UNKNOWN)
extends_documentation_fragment: migd.mig.migctl
options:
  name:
    description:
      - A layout's name, such as C(all-balanced), or profiles with counts, such as C(3g.40gb,1g.10gb:4).
      - With I(entries), the name to save them under, which is otherwise C(ansible).
    type: str
  entries:
    description:
      - The layout itself, as in a layout file. Each key below may also be written with hyphens.
      - C(devices) is C(all), which is the default, or a list of GPU indexes, quoted PCI addresses and UUIDs.
      - C(device_filter) is one or more PCI ids such as C(0x20B210DE), or parts of a product name.
      - C(mig_enabled) says whether MIG is on, and is true by default. MIG needs one of the next three keys.
      - C(mig_devices) has counts by profile, or is C(keep) to leave the instances to another tool.
      - C(mig_instances) lists instances, each with C(profile), and optionally with C(start), C(compute), a C(name) and
        the C(units) that run on it.
      - C(on_demand) makes the room that the fixed instances leave a pool, from which users lease instances.
        With MIG off, it makes a pool of whole GPUs.
      - C(name) and C(units) name the entry's GPUs together, where MIG is off.
    type: list
    elements: dict
  file:
    description: A layout file on the managed host, in which I(name) is looked up first.
    type: path
  gpus:
    description: Only these GPUs, by index, quoted PCI address or UUID. An empty list is refused.
    type: list
    elements: raw
  mode_only:
    description: Set only whether MIG is on.
    type: bool
    default: false
  skip_reset:
    description: Never reset a GPU. A mode that needs it gives C(reboot_required).
    type: bool
    default: false
  persist:
    description: Save the layout for the next boot.
    type: bool
    default: true
  manage_clients:
    description: Stop the client units for a change, and start them again.
    type: bool
    default: true
  wait_idle:
    description: How long to wait for work that is in the way, such as C(30m). A bare number is seconds.
    type: str
  force:
    description:
      - Go ahead although pods or Slurm jobs would be harmed, or their scheduler objects. Each is named in a warning.
      - It never overrides a process or a lease.
    type: bool
    default: false
  settings_dir:
    description:
      - A folder like C(/etc/migd) on the managed host. Check mode plans with its settings and layouts instead.
      - An apply always uses C(/etc/migd), so this is refused outside check mode.
    type: path
"""

EXAMPLES = r"""
- name: Fill every GPU with its smallest profile
  migd.mig.layout:
    name: all-1g

- name: Split two GPUs, once their work has ended
  migd.mig.layout:
    name: training
    entries:
      - devices: [0, "0000:65:00.0"]
        mig_devices: {3g.40gb: 1, 1g.10gb: 4}
    wait_idle: 2h
  register: mig

- name: Give two model servers an instance each
  migd.mig.layout:
    name: serve
    entries:
      - devices: [0]
        mig_instances:
          - {profile: 3g, name: chat, units: [model@chat]}
          - {profile: 2g, name: asr, units: [model@asr]}

- name: Say that the MIG mode waits for a reboot, which the role migd.mig.host would have migd make
  ansible.builtin.debug:
    msg: Reboot to finish the layout.
  when: mig.reboot_required
"""

RETURN = r"""
reboot_required:
  description: Whether the layout waits for a reboot. In check mode, whether migd thinks that likely.
  returned: always
  type: bool
result:
  description: The job's result, or C(planned) in check mode.
  returned: always
  type: str
  sample: applied
error_kind:
  description: Why the layout was not reached, as one word. Null on success.
  returned: always
  type: str
  sample: InUse
report:
  description: What C(migctl apply --json) printed, or C(migctl plan --json) in check mode.
  returned: always
  type: dict
"""

from typing import Any, List, Optional, Tuple

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.migd.mig.plugins.module_utils import obstacles, plans
from ansible_collections.migd.mig.plugins.module_utils.entries import InvalidInput, check_quoted, document
from ansible_collections.migd.mig.plugins.module_utils.migctl import MIGCTL_OPTIONS, Json, migctl

DEFAULT_NAME = "ansible"
ACCEPTED_RESULTS = ("applied", "unchanged", "reboot-required")

OPTIONS = {
    "name": {"type": "str"},
    "entries": {"type": "list", "elements": "dict"},
    "file": {"type": "path"},
    "gpus": {"type": "list", "elements": "raw"},
    "mode_only": {"type": "bool", "default": False},
    "skip_reset": {"type": "bool", "default": False},
    "persist": {"type": "bool", "default": True},
    "manage_clients": {"type": "bool", "default": True},
    "wait_idle": {"type": "str"},
    "force": {"type": "bool", "default": False},
    "settings_dir": {"type": "path"},
}


def finish(module: AnsibleModule, report: Json, failure: Optional[str] = None, **facts: Any) -> None:
    """Ends the task, with the same keys on every path."""
    error_kind = "Degraded" if report.get("result") == "degraded" else (report.get("error") or {}).get("kind")
    keys = {"changed": False, "reboot_required": False, "result": "refused", "error_kind": error_kind}
    keys.update(facts, report=report)
    for overridden in report.get("forced", []):
        module.warn(f"force overrides this: {overridden}")
    if failure is not None:
        module.fail_json(msg=obstacles.with_options(failure), **keys)
    if module._diff:
        keys["diff"] = plans.diff(report, bool(keys["changed"]))
    module.exit_json(**keys)


def layout_arguments(params: Json) -> Tuple[List[str], Optional[str]]:
    """Returns the arguments that name the layout and the GPUs, and the document for migctl's standard input."""
    if params["gpus"] == []:
        raise InvalidInput("gpus is an empty list; leave it out to select every GPU")
    check_quoted(params["gpus"])
    arguments = [f"--gpu={gpu}" for gpu in params["gpus"] or []]
    name, file, text = params["name"], params["file"], None
    if params["entries"] is not None:
        name, file = name or DEFAULT_NAME, "-"
        text = document(name, params["entries"])
    if file:
        arguments.append(f"--file={file}")
    if name:
        arguments.append(f"--selected-config={name}")
    return arguments, text


def run(module: AnsibleModule, command: List[str]) -> Json:
    params = module.params
    switches = {
        "--mode-only": params["mode_only"],
        "--skip-reset": params["skip_reset"],
        "--force": params["force"],
        "--no-persist": not params["persist"],
        "--no-manage-clients": not params["manage_clients"],
    }
    flags = ["--reboot=never", *(flag for flag, wanted in switches.items() if wanted)]
    arguments, text = layout_arguments(params)
    return migctl(module, command + flags + arguments, text)


def check(module: AnsibleModule) -> None:
    settings_dir = module.params["settings_dir"]
    plan = run(module, ["plan", f"--settings={settings_dir}"] if settings_dir else ["plan"])
    if plan.get("error"):
        finish(module, plan, plan["error"]["message"])
    found = obstacles.of_plan(plan, waits=bool(module.params["wait_idle"]))
    for obstacle in found:
        if obstacle.may_clear:
            module.warn(f"the apply depends on this being cleared first: {obstacles.with_options(obstacle.message)}")
    lasting = [obstacle for obstacle in found if not obstacle.may_clear]
    if lasting:
        finish(module, plan, "\n".join(obstacle.message for obstacle in lasting), error_kind=lasting[0].kind)
    finish(module, plan, result="planned", changed=plans.changes(plan), reboot_required=plan["reboot_likely"])


def apply(module: AnsibleModule) -> None:
    if module.params["settings_dir"]:
        raise InvalidInput("settings_dir works only in check mode; write the files to /etc/migd, and leave it out")
    wait_idle = module.params["wait_idle"]
    job = run(module, ["apply", f"--wait-idle={wait_idle}"] if wait_idle else ["apply"])
    # A layout that waits for a reboot changes what the next boot does.
    reboot_required = job["result"] == "reboot-required"
    changed = job.get("changed", True) or reboot_required
    failure = None if job["result"] in ACCEPTED_RESULTS else f"{job['result']}: {causes(job)}"
    finish(module, job, failure, result=job["result"], changed=changed, reboot_required=reboot_required)


def causes(job: Json) -> str:
    messages = [job["error"]["message"]] if job.get("error") else []
    if job.get("rollback_error"):
        messages.append("the rollback failed too: " + job["rollback_error"]["message"])
    return "; ".join(messages + job.get("unit_errors", []))


def main() -> None:
    module = AnsibleModule(
        argument_spec={**OPTIONS, **MIGCTL_OPTIONS},
        required_one_of=[("name", "entries", "file")],
        mutually_exclusive=[("entries", "file")],
        supports_check_mode=True,
    )
    try:
        if module.check_mode:
            check(module)
        else:
            apply(module)
    except InvalidInput as error:
        finish(module, {}, str(error), error_kind="InvalidArgs")


if __name__ == "__main__":
    main()
