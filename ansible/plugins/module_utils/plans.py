# SPDX-License-Identifier: Apache-2.0
"""What migctl's plans change, and the text that --diff compares."""

from typing import Any, Dict, List, Optional


def changes(plan: Dict[str, Any]) -> bool:
    """Whether an apply would change a GPU, the saved choice or a name, or would start a service."""
    renames = any(name["fate"] != "kept" for name in plan.get("names", []))
    return bool(plan["changes"] or plan["saves"] or renames or plan["units"].get("start"))


def diff(report: Dict[str, Any], changed: bool) -> Dict[str, str]:
    """Describes a plan or a finished job. Both give the same text for the same change."""
    gpus = report.get("gpus", [])
    units = report.get("units") or {"stop": report.get("stopped", []), "start": report.get("started", [])}
    fates = {name["name"]: name["fate"] for name in report.get("names", [])}
    before, after = (_describe(gpus, side, fates) for side in ("before", "after"))
    after += [f"name {name}: {fate}" for name, fate in sorted(fates.items()) if fate != "kept"]
    after += [f"{unit}: stopped for the change" for unit in sorted(units["stop"])]
    after += [f"{unit}: started on its instance" for unit in sorted(units.get("start", []))]
    if changed and before == after:
        after.append("the saved layout changes")
    return {"before": "".join(line + "\n" for line in before), "after": "".join(line + "\n" for line in after)}


def _describe(gpus: List[Dict[str, Any]], side: str, fates: Dict[str, str]) -> List[str]:
    def named(name: Optional[str], is_removed: bool = False) -> str:
        """A plan holds only the new name of a device that stays."""
        return f", as {name}" if name and (side == "after" or is_removed or fates.get(name) == "kept") else ""

    absent = "new" if side == "before" else "removed"
    lines = []
    for gpu in gpus:
        place = f"GPU {gpu['index']} ({gpu['address']}):"
        lines.append(f"{place} MIG {'on' if gpu['enabled_' + side] else 'off'}{named(gpu.get('instance_name'))}")
        if gpu["provisional"] and side == "after":
            lines.append(f"{place} instances are planned once MIG is on")
        for instance in sorted(gpu["instances"], key=lambda instance: instance["start"]):
            if instance["fate"] != absent:
                details = _split(instance, side) + named(instance.get("name"), instance["fate"] == "removed")
                lines.append(f"{place} {instance['profile']} at {instance['start']}{details}")
    return lines


def _split(instance: Dict[str, Any], side: str) -> str:
    """A plan holds only the new compute instances of an instance that it splits anew."""
    if instance["fate"] == "resplit" and side == "before":
        return ", split differently"
    widths = instance["compute"]
    if len(widths) == 1 and instance["profile"].startswith(f"{widths[0]}g"):
        return ""
    return ", split into " + ("+".join(f"{width}c" for width in widths) or "nothing")
