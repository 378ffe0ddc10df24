# SPDX-License-Identifier: Apache-2.0
"""migctl's plans as the text that --diff compares."""

from typing import Any, Dict, List


def diff(report: Dict[str, Any]) -> Dict[str, str]:
    """Describes a plan or a finished job. Both give the same text for the same change."""
    gpus = report.get("gpus", [])
    units = report["units"]["stop"] if "units" in report else report.get("stopped", [])
    stops = "".join(f"{unit}: stopped for the change, then started again\n" for unit in sorted(units))
    return {"before": _describe(gpus, "before"), "after": _describe(gpus, "after") + stops}


def _describe(gpus: List[Dict[str, Any]], side: str) -> str:
    absent = "new" if side == "before" else "removed"
    lines = []
    for gpu in gpus:
        place = f"GPU {gpu['index']} ({gpu['address']}):"
        lines.append(f"{place} MIG {'on' if gpu['enabled_' + side] else 'off'}")
        if gpu["provisional"] and side == "after":
            lines.append(f"{place} instances are planned once MIG is on")
        for instance in sorted(gpu["instances"], key=lambda instance: instance["start"]):
            if instance["fate"] != absent:
                lines.append(f"{place} {instance['profile']} at {instance['start']}{_split(instance, side)}")
    return "".join(line + "\n" for line in lines)


def _split(instance: Dict[str, Any], side: str) -> str:
    """A plan holds only the new compute instances of an instance that it splits anew."""
    if instance["fate"] == "resplit" and side == "before":
        return ", split differently"
    widths = instance["compute"]
    if len(widths) == 1 and instance["profile"].startswith(f"{widths[0]}g"):
        return ""
    return ", split into " + ("+".join(f"{width}c" for width in widths) or "nothing")
