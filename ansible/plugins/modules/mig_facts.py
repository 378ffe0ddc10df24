#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

DOCUMENTATION = r"""
module: mig_facts
short_description: Gather the MIG state of NVIDIA GPUs
version_added: 0.1.0
description:
  - Reads the hardware afresh through migd. Needs no privilege.
  - A drifted or failed host, or one without a driver, is a fact and not a failure.
author: The migd project (!UNKNOWN)
extends_documentation_fragment: migd.mig.migctl
options:
  wait:
    description: First wait this long, such as C(10m), for migd's boot job to end.
    type: str
"""

EXAMPLES = r"""
- name: Read the GPUs
  migd.mig.mig_facts:

- name: Show the MIG devices of GPU 0
  ansible.builtin.debug:
    msg: "{{ ansible_facts.mig.instances | selectattr('gpu', 'eq', 0) | map(attribute='uuid') }}"
"""

RETURN = r"""
ansible_facts:
  description: Facts to add.
  returned: always
  type: complex
  contains:
    mig:
      description: What C(migctl status --json) prints, with I(instances) and I(busy) added.
      type: complex
      contains:
        state:
          description: The host's state.
          type: str
          sample: ready
        layout:
          description: The name last saved, or null.
          type: str
        problems:
          description: Why the state is neither C(ready) nor C(unmanaged).
          type: list
          elements: str
        busy:
          description: Whether a process, a service, a pod, a Slurm job or a C(migctl run) holds any device.
          type: bool
        gpus:
          description: Each GPU with its C(index), C(address), C(uuid), C(name), C(mig), C(room) and C(on_demand).
          type: list
          elements: dict
        names:
          description: The layout's names, each with its C(devices), and its C(units) with their C(state).
          type: list
          elements: dict
        leases:
          description: The leases that are held, as C(migctl leases --json) gives them.
          type: list
          elements: dict
        waiting:
          description: The requests that wait for a lease, in order.
          type: list
          elements: dict
        instances:
          description: Every MIG device of the host, with its name, its lease, and its holders.
          type: list
          elements: dict
          sample:
            - {gpu: 0, address: "0000:07:00.0", profile: 3g.40gb, uuid: MIG-..., gpu_instance_id: 2,
               compute_instance_id: 0, start: 4, size: 4, sms: 42, memory_mib: 40192, users: [], allocated_to: [],
               lease: null, name: chat}
"""

from typing import Iterator

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.migd.mig.plugins.module_utils.migctl import MIGCTL_OPTIONS, Json, migctl


def devices(gpu: Json) -> Iterator[Json]:
    for instance in (gpu["mig"] or {}).get("instances", []):
        for compute in instance["compute"]:
            whole = instance["profile"].startswith(f"{compute['slices']}g")
            yield {
                "gpu": gpu["index"],
                "address": gpu["address"],
                "profile": instance["profile"] if whole else f"{compute['slices']}c.{instance['profile']}",
                "uuid": compute["uuid"],
                "gpu_instance_id": instance["id"],
                "compute_instance_id": compute["id"],
                "start": instance["placement"]["start"],
                "size": instance["placement"]["size"],
                "sms": compute["sms"],
                "memory_mib": instance["memory_mib"],
                "users": compute["users"],
                "allocated_to": compute.get("allocated_to", []),
                "lease": instance.get("lease"),
                "name": instance.get("name"),
            }


def main() -> None:
    module = AnsibleModule(argument_spec={"wait": {"type": "str"}, **MIGCTL_OPTIONS}, supports_check_mode=True)
    wait = module.params["wait"]
    status = migctl(module, ["wait", f"--timeout={wait}"] if wait else ["status"])
    if status.get("error"):
        module.fail_json(msg=status["error"]["message"])
    instances = [device for gpu in status["gpus"] for device in devices(gpu)]
    busy = any(each["users"] or each.get("allocated_to") for each in status["gpus"] + instances)
    busy = busy or any(lease["pid"] for lease in status.get("leases", []))
    module.exit_json(changed=False, ansible_facts={"mig": dict(status, instances=instances, busy=busy)})


if __name__ == "__main__":
    main()
