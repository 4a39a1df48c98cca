"""The targets and the printed lines. A ratio is unipool over its best peer: lower is better."""

import math
import statistics
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from .contenders import BEST_TORCH, MAPPED

Medians = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Target:
    """In each row that matches `rows`, the ratio must be at most `must`.

    Over those rows, its median must be at most `median`.
    """

    rows: str
    title: str
    peers: tuple[str, ...]
    must: float | None = None
    aim: float | None = None
    median: float | None = None
    ours: str = "unipool"

    def ratio(self, row: str, figures: dict[str, float]) -> float | None:
        if not fnmatchcase(row, self.rows) or not figures.keys() >= {self.ours, *self.peers}:
            return None
        ours, best = figures[self.ours], min(figures[name] for name in self.peers)
        # Where nobody fitted, there is nothing to compare.
        return None if ours == best == math.inf or best <= 0 else ours / best


EXPANDABLE, LIVE = ("expandable_segments",), ("live_bytes",)
TARGETS = [
    Target("fit_*_room", "fit: least room", LIVE, 1.09, median=1.05),
    Target("fit_*_room", "  native's", LIVE, ours="native"),
    Target("fit_*_room", "  expandable_segments'", LIVE, ours="expandable_segments"),
    Target("fit_*_room", "fit: least room, over native", ("native",), aim=1),
    Target("fit_*_held", "fit: GPU memory held", LIVE, 1.22, median=1.11),
    Target("fit_*_held", "  native's", LIVE, ours="native"),
    Target("fit_*_held", "  expandable_segments'", LIVE, ours="expandable_segments"),
    Target("steps_*_ahead", "steps: host runs ahead", BEST_TORCH, 1.02, median=1),
    Target("steps_*_synced", "steps: host waits for each", BEST_TORCH, 1.02, median=1),
    # These two have one sample each.
    Target("steps_*_cold", "steps: from cold", BEST_TORCH, aim=1),
    Target("steps_*_held", "steps: GPU memory held", EXPANDABLE, aim=1),
    Target("prepared_step", "step with a prepared batch", BEST_TORCH, 1.02),
    Target("full_gpu_*", "steps at 98% full", BEST_TORCH, 1.03),
    Target("busy_decoding", "decoding beside a busy stream", BEST_TORCH, 1.02),
    Target("tight_*_whole", "at 95%: time from cold", BEST_TORCH, aim=1),
    Target("tight_*_steady", "at 95%: time, second pass", BEST_TORCH, aim=1),
    Target("largest_batch_each_held", "largest batch: GPU memory per item", EXPANDABLE, aim=1),
    Target("fit_*_room", "mapped: least room", LIVE, 1.04, median=1.015, ours=MAPPED),
    Target("fit_*_held", "mapped: GPU memory held", LIVE, 1.06, median=1.03, ours=MAPPED),
    Target("steps_*_ahead", "mapped: host runs ahead", BEST_TORCH, 1.02, median=1, ours=MAPPED),
    Target(
        "steps_*_synced", "mapped: host waits for each", BEST_TORCH, 1.02, median=1, ours=MAPPED
    ),
    Target("full_gpu_*", "mapped: steps at 98% full", BEST_TORCH, 1.03, ours=MAPPED),
    Target("busy_decoding", "mapped: beside a busy stream", BEST_TORCH, 1.02, ours=MAPPED),
    Target(
        "tight_*_steady", "mapped: at 95%, second pass", BEST_TORCH, 1.02, median=1, ours=MAPPED
    ),
    Target(
        "largest_batch_each_held", "mapped: largest batch, per item", EXPANDABLE, 1, ours=MAPPED
    ),
    # The allowance is 128 MiB over the 2 MiB that are live, and the aim 32 MiB over.
    Target("survivors_held", "survivors: GPU memory held", ("allowance",), 1, 34 / 130),
    Target("limit_held", "under a limit: GPU memory held", ("limit",), 1.05, 1),
    # An allocation that waits takes much of the queued work's time, and one that maps takes little.
    Target("busy_allocation_time", "allocation on a busy GPU", ("queued_work",), 0.1, 0.02),
    Target("streams_*_whole", "side streams: time", ("native",), 1.01, 0.97),
    Target("streams_*_held", "side streams: GPU memory held", ("native",), 1.05, 0.90),
    Target("torch_empty", "torch.empty", BEST_TORCH, 0.85, 0.77),
    Target("launch_bound_step", "launch-bound step", BEST_TORCH, 0.97, 0.90),
    Target("generation", "generation", BEST_TORCH, 1.01, 0.97),
    Target("jax_*_step", "JAX: time", ("bfc",), 1.02, 0.95),
    Target("jax_*_held", "JAX: GPU memory held", ("bfc",), 1.05, 0.90),
    Target("graph_and_cupy_held", "graph and CuPy: GPU memory held", ("separate_pools",), 1, 1),
    Target("graph_and_cupy_held", "the same, over the larger one", ("larger_alone",), aim=1),
    Target("pipeline_held", "three frameworks: GPU memory held", ("separate_pools",), 0.50),
    Target("pipeline_synced_held", "the same, a wait after each", ("separate_pools",), 0.50),
    Target("lap_time", "a lap at 65%", ("fills_alone",), 1.1, 1.1),
    Target("cupy_empty", "cupy.empty", ("cupy_pool",), 0.82, 0.80),
    Target("cupy_small_operations", "small CuPy operations", ("cupy_pool",), 0.99, 0.80),
    Target("pinned_*_held", "pinned: RAM held", ("native",), 1.01, 1),
    # These three have one sample each.
    Target("pinned_*_first", "pinned: first pinning", ("native",), 1.25, 1),
    Target("pinned_ragged_time", "pinned: ragged batches", ("native",), 1.25, 1),
    Target("pinned_checkpoint_again", "pinned: next checkpoint", ("native",), 2, 1),
    Target("pinned_copies", "pinned: copies", ("native",), 1.02, 1),
    Target("pinned_reuse", "pinned: large pair", ("native",), 1.05, 1),
    Target("pinned_*_pair", "pinned: small pair", ("native",), 1, 0.5),
    Target("pinned_data_loader", "pinned: DataLoader", ("native",), 1.01, 0.95),
    Target("pinned_offloading", "pinned: offloading step", ("native",), 1.01, 0.95),
    Target("regions_dropped_*_time", "regions: keep=False, a GiB", ("allowance",), 1, 0.6),
    Target("regions_dropped_room", "regions: size over what returns", ("returned",), 1 / 0.99),
    Target("regions_kept_*_time", "regions: keep=True", ("pinned_copy",), 1 / 0.85),
    Target("regions_kept_*_time", "  over .cpu() and .cuda()", ("by_hand",)),
    Target("regions_kept_first", "  the first sleep, over .cpu()", ("by_hand",)),
    Target("regions_graphs_time", "regions: over capturing again", ("capturing_again",)),
    Target("regions_step", "step in a region, over outside", ("unipool_no_region",), 1.02, 1),
    Target("regions_step", "  over native", ("native",), 1.02, 1),
    Target("sites_step", "sites on, over off", ("unipool",), 1.10, 1.03, ours="unipool_sites"),
    Target("report_step", "report on, over off", ("unipool",), 1.05, 1.03, ours="unipool_report"),
    Target("one_size", "C, one size", ("driver",), 0.11, 0.05),
    Target("one_size_default_stream", "C, legacy stream", ("driver",), 0.067, 0.05),
    Target("random_sizes", "C, random sizes", ("driver",), 0.035, 0.02),
    Target("eight_threads", "C, 8 threads", ("driver",), 0.0033, 0.0025),
    Target("large_blocks", "C, 256 MiB", ("driver",), 1.15, 1),
    Target("install", "import and install", ("allowance",), 1, 0.4),
]


def is_memory(row: str) -> bool:
    return row.endswith(("_held", "_room"))


def scaled(row: str, value: float) -> str:
    if value == math.inf:
        return "did not fit"
    if is_memory(row):
        return f"{value / 2**30:.2f} GiB" if value >= 2**30 else f"{value / 2**20:.1f} MiB"
    if row.startswith(("largest", "holes", "hit_rate")):
        return f"{value:g}"
    unit, size = ("ms", 1e6) if value >= 1e6 else ("us", 1e3) if value >= 1e3 else ("ns", 1)
    return f"{value / size:.4g} {unit}"


def line(row: str, figures: dict[str, float], noise: float | None = None) -> str:
    """Its ratios are to the peers that ran, which may be fewer than a verdict needs."""
    shown = {name: scaled(row, value) for name, value in figures.items()}
    if row.startswith("fit_"):
        for name, value in figures.items():
            if name not in LIVE and value < math.inf:
                shown[name] = f"{value / figures['live_bytes']:.3f}"
        return f"{row}: " + ", ".join(f"{name} {text}" for name, text in shown.items())
    for target in TARGETS:
        peers = tuple(name for name in target.peers if name in figures)
        for name in figures:
            if peers and name.partition(":")[0] == target.ours:
                ratio = replace(target, peers=peers, ours=name).ratio(row, figures)
                shown[name] += "" if ratio is None else f" ({ratio:.4g}x)"
    text = ", ".join(f"{name} {text}" for name, text in shown.items())
    return f"{row}: {text}" + ("" if noise is None else f"; noise {noise:.1%}")


def _verdict(target: Target, ratios: list[float], rows: int) -> str:
    bounds = {"median": target.median, "must": target.must, "aim": target.aim}
    words = [f"{name} {bound:.3g}" for name, bound in bounds.items() if bound is not None]
    if target.must is not None:
        missed = max(ratios) > target.must or (
            target.median is not None and statistics.median(ratios) > target.median
        )
        words.append("MISSED" if missed else "met" if len(ratios) == rows else "INCOMPLETE")
    return " ".join(words)


def table(medians: Medians, variant: str | None = None) -> str:
    """Of several jobs it gives the median and the worst. A variant is judged in unipool's place."""
    targets = TARGETS
    if variant:
        targets = [replace(each, ours=variant) for each in TARGETS if each.ours == "unipool"]
    lines = []
    for target in targets:
        rows = [row for row in medians if fnmatchcase(row, target.rows)]
        found = {row: target.ratio(row, medians[row]) for row in rows}
        ratios = {row: ratio for row, ratio in found.items() if ratio is not None}
        if not ratios:
            continue
        parts = [_verdict(target, list(ratios.values()), len(rows))]
        if "*" in target.rows:
            worst = max(ratios, key=ratios.__getitem__)
            parts += [
                f"worst {ratios[worst]:.4f} in {worst}",
                f"{len(ratios)} of {len(rows)} compared",
            ]
        middle = statistics.median(ratios.values())
        lines.append(f"{target.title:<30}{middle:8.4f}  " + ", ".join(filter(None, parts)))
    return "\n".join(lines)
