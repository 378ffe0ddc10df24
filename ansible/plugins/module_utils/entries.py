# SPDX-License-Identifier: Apache-2.0
"""Turns the `entries` option into a layout file.

The entries are validated here and not as suboptions, because Ansible allows no hyphen in an option's name.
"""

import json
from typing import Any, Dict, List

from ansible.module_utils.common.arg_spec import ArgumentSpecValidator

KEYS = {
    "devices": {"type": "raw", "default": "all"},
    "device-filter": {"type": "raw", "aliases": ["device_filter"]},
    "mig-enabled": {"type": "bool", "default": True, "aliases": ["mig_enabled"]},
    "mig-devices": {"type": "raw", "aliases": ["mig_devices"]},
    "mig-instances": {"type": "list", "elements": "dict", "aliases": ["mig_instances"]},
    "on-demand": {"type": "bool", "aliases": ["on_demand"]},
    "name": {"type": "str"},
    "units": {"type": "list", "elements": "str"},
}


class InvalidInput(ValueError):
    """A mistake in the task's options."""


def check_quoted(devices: Any) -> None:
    """YAML reads an unquoted 0000:17:00.0 as a number in base 60."""
    for device in devices if isinstance(devices, list) else [devices]:
        if isinstance(device, float):
            raise InvalidInput(f"YAML read a PCI address as the number {device}; put the address in quotes")


def document(name: str, entries: List[Dict[str, Any]]) -> str:
    layout = [_validated(entry, number) for number, entry in enumerate(entries, 1)]
    return json.dumps({"version": "v1", "mig-configs": {name: layout}}, ensure_ascii=False)


def _validated(entry: Dict[str, Any], number: int) -> Dict[str, Any]:
    if len({str(key).replace("_", "-") for key in entry}) < len(entry):
        raise InvalidInput(f"entry {number} has a key both with hyphens and with underscores; keep one of them")
    result = ArgumentSpecValidator(KEYS).validate(entry)
    if result.error_messages:
        raise InvalidInput(f"entry {number} is not valid: " + "; ".join(result.error_messages))
    values = result.validated_parameters
    check_quoted(values["devices"])
    return {key: values[key] for key in KEYS if values[key] is not None}
