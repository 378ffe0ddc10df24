# SPDX-License-Identifier: Apache-2.0
"""What a plan shows to be in the way of an apply, worded for a playbook."""

from typing import Any, Dict, List, NamedTuple

SCHEDULED_KINDS = ("pod", "slurm-job")
# migctl's flags as its messages quote them, and the options that stand for them.
OPTIONS = {
    "`--wait-idle`": "`wait_idle`",
    "`--force`": "`force: true`",
    "`--no-manage-clients`": "`manage_clients: false`",
}


class Obstacle(NamedTuple):
    """A reason to refuse an apply. `may_clear` says whether the apply could yet get past it."""

    kind: str
    message: str
    may_clear: bool


def with_options(message: str) -> str:
    """Replaces the flags that a message of migctl offers by the module's options."""
    for flag, option in OPTIONS.items():
        message = message.replace(flag, option)
    return message


def of_plan(plan: Dict[str, Any], waits: bool) -> List[Obstacle]:
    found = []
    # A `before` unit may drain the host. So may migd's own Slurm unit, which is listed among them.
    may_drain = bool(plan["units"]["before"])
    if plan["blockers"]:
        found.append(Obstacle("InUse", _in_use(plan["blockers"]), waits or may_drain))
    refusal = plan.get("refusal")
    if refusal:
        wants_drain = refusal.get("remedy", {}).get("action") == "drain-slurm-node"
        found.append(Obstacle(refusal["kind"], refusal["message"], wants_drain and may_drain))
    return found


def _in_use(blockers: List[Dict[str, Any]]) -> str:
    can_force = all(blocker.get("kind") in SCHEDULED_KINDS for blocker in blockers)
    steps = "end that work or set `wait_idle`" + ("; `force: true` overrides this check" if can_force else "")
    return f"in use by {', '.join(map(_holder, blockers))}; {steps}"


def _holder(blocker: Dict[str, Any]) -> str:
    name = blocker.get("holder") or f"PID {blocker['pid']} ({blocker['command']})"
    reason = f", because {blocker['reason']}" if blocker.get("reason") else ""
    return f"{name} on GPU {blocker['gpu']}{reason}"
