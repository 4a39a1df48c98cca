"""The targets and the printed lines. A ratio is unipool over its best peer: lower is better."""

import math
import statistics
from dataclasses import dataclass
from fnmatch import fnmatchcase

from .contenders import BEST_TORCH

Medians = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Target:
    """In each row that matches `rows`, the ratio must be at most `must`."""

    rows: str
    title: str
    peers: tuple[str, ...]
    must: float | None
    aim: float
    ours: str = "unipool"

    def ratio(self, row: str, figures: dict[str, float]) -> float | None:
        if not fnmatchcase(row, self.rows) or not figures.keys() >= {self.ours, *self.peers}:
            return None
        ours, best = figures[self.ours], min(figures[name] for name in self.peers)
        # Where nobody fitted, there is nothing to compare.
        return None if ours == best == math.inf or best <= 0 else ours / best


EXPANDABLE = ("expandable_segments",)
TARGETS = [
    Target("ragged_*_held", "ragged: card held", EXPANDABLE, 1.10, 1),
    Target("ragged_*_whole", "ragged: time from cold", BEST_TORCH, 1.01, 0.97),
    Target("ragged_*_steady", "ragged: time, second pass", BEST_TORCH, 1.01, 0.97),
    Target("tight_*_whole", "at 95%: time from cold", BEST_TORCH, 1, 0.80),
    Target("tight_*_steady", "at 95%: time, second pass", BEST_TORCH, 1, 0.80),
    Target("full_card_step_time", "steady step at 99%", BEST_TORCH, 1.01, 0.97),
    Target("largest_batch_each_held", "largest batch: card per item", EXPANDABLE, 1, 0.997),
    Target("largest_beside_weights_each_held", "the same, beside weights", EXPANDABLE, 1, 0.997),
    # The allowance is 128 MiB over the 2 MiB that are live, and the aim 32 MiB over.
    Target("survivors_held", "survivors: card held", ("allowance",), 1, 34 / 130),
    Target("limit_held", "under a limit: card held", ("limit",), 1.05, 1),
    # An allocation that waits takes much of the queued work's time, and one that maps takes little.
    Target("busy_allocation_time", "allocation on a busy GPU", ("queued_work",), 0.1, 0.02),
    Target("streams_*_whole", "side streams: time", ("native",), 1.01, 0.97),
    Target("streams_*_held", "side streams: card held", ("native",), 1.05, 0.90),
    Target("torch_empty", "torch.empty", ("native",), 0.83, 0.77),
    Target("launch_bound_step", "launch-bound step", BEST_TORCH, 0.96, 0.88),
    Target("compute_bound_step", "compute-bound step", BEST_TORCH, 1.01, 0.97),
    Target("generation", "generation", BEST_TORCH, 1.01, 0.97),
    Target("jax_*_step", "JAX: time", ("bfc",), 1.02, 0.95),
    Target("jax_*_held", "JAX: card held", ("bfc",), 1.05, 0.90),
    Target("graph_and_cupy_held", "graph and CuPy: card held", ("separate_pools",), 1, 1),
    Target("graph_and_cupy_held", "the same, over the larger one", ("larger_alone",), None, 1),
    Target("pipeline_held", "three frameworks: card held", ("live_bytes",), 1.15, 1.05),
    Target("lap_time", "a lap at 65%", ("fills_alone",), 1.1, 1.1),
    Target("cupy_empty", "cupy.empty", ("cupy_pool",), 0.87, 0.80),
    Target("cupy_small_operations", "small CuPy operations", ("cupy_pool",), 1, 0.80),
    Target("pinned_*_held", "pinned: RAM held", ("live_bytes",), 1.15, 1.05),
    Target("pinned_in_turn_first", "pinned: first 1 GiB", ("native",), 0.6, 0.4),
    Target("pinned_*_pair", "pinned: small pair", ("native",), 1, 0.5),
    Target("pinned_data_loader", "pinned: DataLoader", ("native",), 1.01, 0.95),
    Target("pinned_offloading", "pinned: offloading step", ("native",), 1.01, 0.95),
    Target("sites_step", "sites on, over off", ("unipool",), 1.10, 1.03, ours="unipool_sites"),
    Target("one_size", "C, one size", ("driver",), 1 / 9, 1 / 20),
    Target("random_sizes", "C, random sizes", ("driver",), 1 / 25, 1 / 50),
    Target("eight_threads", "C, 8 threads", ("driver",), 1 / 200, 1 / 400),
    Target("large_blocks", "C, 256 MiB", ("driver",), 1.15, 1),
    Target("install", "import and install", ("allowance",), 1, 0.4),
]


def scaled(row: str, value: float) -> str:
    if value == math.inf:
        return "did not fit"
    if row.endswith("_held"):
        return f"{value / 2**30:.2f} GiB" if value >= 2**30 else f"{value / 2**20:.1f} MiB"
    if row.startswith(("largest", "holes", "hit_rate")):
        return f"{value:g}"
    unit, size = ("ms", 1e6) if value >= 1e6 else ("us", 1e3) if value >= 1e3 else ("ns", 1)
    return f"{value / size:.4g} {unit}"


def line(row: str, figures: dict[str, float]) -> str:
    ratios = (target.ratio(row, figures) for target in TARGETS)
    return (
        f"{row}: "
        + ", ".join(f"{name} {scaled(row, value)}" for name, value in figures.items())
        + "".join(f" ({ratio:.3g}x)" for ratio in ratios if ratio is not None)
    )


def table(medians: Medians) -> str:
    """Of several jobs it gives the median, and judges by the worst."""
    lines = []
    for target in TARGETS:
        rows = [row for row in medians if fnmatchcase(row, target.rows)]
        found = {row: target.ratio(row, medians[row]) for row in rows}
        ratios = {row: ratio for row, ratio in found.items() if ratio is not None}
        if not ratios:
            continue
        worst = max(ratios, key=ratios.__getitem__)
        text = f"{target.title:<30}{statistics.median(ratios.values()):8.4f}  "
        if target.must is None:
            text += f"{'':<12} aim {target.aim:.3g}"
        else:
            verdict = "met" if ratios[worst] <= target.must else "MISSED"
            text += f"must {target.must:<7.3g} aim {target.aim:<7.3g} {verdict}"
        if "*" in target.rows:
            text += f", worst {ratios[worst]:.4f} in {worst}, {len(ratios)} of {len(rows)} compared"
        lines.append(text)
    return "\n".join(lines)
