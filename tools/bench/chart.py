"""The README's chart."""

import math

from .report import Medians, scaled

PANELS = {
    "random_sizes": "Time to allocate and free in C, random sizes",
    "torch_empty": "Time to make and drop a PyTorch tensor",
    "launch_bound_step": "Time of a small training step",
    "cupy_empty": "Time to make and drop a CuPy array",
    "fit_held": "GPU memory held, mean of the recorded jobs",
    "pipeline_held": "GPU memory held by three frameworks",
}
# Second copies and other controls are left out.
LABELS = {
    "unipool": "unipool",
    "unipool_mapped": "unipool, mapped pages",
    "driver": "CUDA's pool alone",
    "native": "PyTorch's default",
    "expandable_segments": "PyTorch, expandable segments",
    "cudaMallocAsync": "PyTorch on CUDA's pool",
    "cupy_pool": "CuPy's default",
    "MemoryAsyncPool": "CuPy on CUDA's pool",
    "through_torch": "CuPy through PyTorch",
    "rmm_pool": "RMM's pool",
    "rmm_async": "RMM on CUDA's pool",
    "separate_pools": "Each on its own pool",
    "live_bytes": "Memory in use",
}


def _mean_held(medians: Medians) -> dict[str, float]:
    """Over the recorded jobs that every contender finished."""
    rows = [
        figures
        for row, figures in medians.items()
        if row.startswith("fit_") and row.endswith("_held") and math.inf not in figures.values()
    ]
    names = {name for figures in rows for name in figures}
    rows = [figures for figures in rows if figures.keys() == names]
    return {name: sum(figures[name] for figures in rows) / len(rows) for name in names if rows}


def draw(medians: Medians, gpu: str, path: str) -> None:
    from matplotlib.figure import Figure

    medians = medians | {"fit_held": _mean_held(medians)}
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle(f"{gpu}: shorter is better", x=0.01, ha="left")
    for axes, (row, title) in zip(figure.subplots(3, 2).flat, PANELS.items(), strict=True):
        figures = medians.get(row, {})
        names = sorted(figures.keys() & LABELS.keys(), key=figures.__getitem__, reverse=True)
        bars = axes.barh(
            [LABELS[name] for name in names],
            [figures[name] for name in names],
            color=["#1f77b4" if name.startswith("unipool") else "#c4c4c4" for name in names],
        )
        axes.bar_label(bars, [scaled(row, figures[name]) for name in names], padding=3, fontsize=9)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
