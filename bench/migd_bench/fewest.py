"""The fewest instances that a change of layout must destroy, by brute force and without migd's planner."""

import json
from collections import Counter, defaultdict

from .rig import PROJECT

# A profile name and a start.
Arrangement = frozenset[tuple[str, int]]
# Profile names, sorted.
Layout = tuple[str, ...]


def arrangements(board: str) -> dict[Layout, list[Arrangement]]:
    """Every way to place every layout. On H100, placements and instance limits are all that can run out."""
    boards = json.loads((PROJECT / "src/gpu/sim/machine/boards.json").read_text())
    (rows,) = (entry["profiles"] for entry in boards if entry["key"] == board)
    placed: list[tuple[Arrangement, set[int]]] = [(frozenset(), set())]
    for name, _, _, _, limit, *_, size, starts in rows:
        for start in starts:
            slices = set(range(start, start + size))
            placed += [
                (arrangement | {(name, start)}, used | slices)
                for arrangement, used in placed
                if not used & slices and Counter(held for held, _ in arrangement)[name] < limit
            ]
    by_layout = defaultdict(list)
    for arrangement, _ in placed[1:]:
        by_layout[tuple(sorted(name for name, _ in arrangement))].append(arrangement)
    return by_layout


def fewest_destroys(current: Arrangement, targets: list[Arrangement]) -> int:
    return min(len(current - target) for target in targets)
