"""The targets, the printed table and the chart."""

from dataclasses import dataclass

Medians = dict[str, dict[str, float]]
BEST_TORCH = ("native", "expandable_segments", "cudaMallocAsync")


@dataclass(frozen=True)
class Target:
    """unipool's figure over the best of `peers` must be at most `must`."""

    row: str
    title: str
    peers: tuple[str, ...]
    must: float
    aim: float

    def ratio(self, medians: Medians) -> float | None:
        row = medians.get(self.row, {})
        peers = [row[name] for name in self.peers if name in row]
        if "unipool" not in row or len(peers) < len(self.peers):
            return None
        if self.row == "largest_batch":
            return max(peers) / row["unipool"]
        return row["unipool"] / min(peers, default=1e6)  # with no peer, in milliseconds


TARGETS = [
    Target("one_size", "C, one size", ("driver",), 1 / 6, 1 / 20),
    Target("random_sizes", "C, random sizes", ("driver",), 1 / 15, 1 / 50),
    Target("eight_threads", "C, 8 threads", ("driver",), 1 / 100, 1 / 300),
    Target("large_blocks", "C, 256 MiB", ("driver",), 1.15, 1),
    Target("torch_empty", "torch.empty", ("native",), 0.90, 0.75),
    Target("launch_bound_step", "launch-bound step", BEST_TORCH, 0.97, 0.90),
    Target("compute_bound_step", "compute-bound step", BEST_TORCH, 1.01, 0.97),
    Target("generation", "generation", BEST_TORCH, 1.01, 0.97),
    Target("cupy_empty", "cupy.empty", ("cupy_pool",), 1, 0.80),
    Target("cupy_small_operations", "small CuPy operations", ("cupy_pool",), 1, 0.80),
    Target("ragged_held", "card held, ragged batches", ("cudaMallocAsync",), 1, 1),
    Target("pipeline_held", "card held, three frameworks", ("live_bytes",), 1.15, 1.05),
    Target("largest_batch", "largest batch", ("native",), 1, 1),
    Target("lap", "a lap at 65%", ("fills_alone",), 1.1, 1.1),
    Target("install", "import and install, ms", (), 50, 20),
]


def _scaled(row: str, value: float) -> str:
    if row.endswith("_held"):
        return f"{value / 2**30:.2f} GiB"
    if row.startswith(("largest", "holes", "hit_rate")):
        return f"{value:g}"
    unit, size = ("ms", 1e6) if value >= 1e6 else ("us", 1e3) if value >= 1e3 else ("ns", 1)
    return f"{value / size:.4g} {unit}"


def table(medians: Medians) -> str:
    lines = [
        f"{row}: " + ", ".join(f"{name} {_scaled(row, value)}" for name, value in values.items())
        for row, values in medians.items()
        if not row.endswith("_held") or row.startswith(("ragged", "pipeline", "replay"))
    ]
    for target in TARGETS:
        if (ratio := target.ratio(medians)) is not None:
            verdict = "met" if ratio <= target.must else "MISSED"
            lines.append(
                f"{target.title:<30}{ratio:8.4f}  "
                f"must {target.must:<7.3g} aim {target.aim:<7.3g} {verdict}"
            )
    return "\n".join(lines)


PANELS = {
    "random_sizes": "C: allocate + free, random sizes",
    "torch_empty": "torch.empty and drop",
    "launch_bound_step": "Launch-bound training step",
    "cupy_empty": "cupy.empty and drop",
    "ragged_held": "Card held: GPT-2, ragged batches",
    "pipeline_held": "Card held: CuPy + torch + JAX",
}


def chart(medians: Medians, card: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5.4), layout="constrained")
    figure.suptitle(f"{card}: shorter is better", x=0.01, ha="left")
    for axes, (row, title) in zip(figure.subplots(2, 3).flat, PANELS.items(), strict=True):
        values = dict(sorted(medians.get(row, {}).items(), key=lambda item: -item[1]))
        colors = ["#1f77b4" if name == "unipool" else "#c4c4c4" for name in values]
        bars = axes.barh(list(values), list(values.values()), color=colors)
        axes.bar_label(
            bars, [_scaled(row, value) for value in values.values()], padding=3, fontsize=9
        )
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
