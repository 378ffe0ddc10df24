# SPDX-License-Identifier: Apache-2.0
"""Runs migctl and reads its one JSON object."""

import json
from typing import Any, Dict, List, Optional

from ansible.module_utils.basic import AnsibleModule

Json = Dict[str, Any]

MIGCTL_OPTIONS = {
    "executable": {"type": "str", "default": "migctl"},
    "direct": {"type": "bool", "default": False},
    "simulate": {"type": "str"},
}


def migctl(module: AnsibleModule, arguments: List[str], document: Optional[str] = None) -> Json:
    """Returns the object whatever the exit code, since a failure is described there too."""
    command = [module.get_bin_path(module.params["executable"], required=True), "--json", "--no-ask-password"]
    if module.params["direct"]:
        command.append("--direct")
    if module.params["simulate"]:
        command.append("--simulate=" + module.params["simulate"])
    code, output, errors = module.run_command(command + arguments, data=document, expand_user_and_vars=False)
    try:
        reply: Json = json.loads(output)
    except ValueError:
        module.fail_json(msg=f"migctl exited with {code} and printed no JSON", rc=code, stdout=output, stderr=errors)
    for warning in reply.get("warnings", []):
        module.warn(warning)
    return reply
