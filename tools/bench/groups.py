"""The groups of rows, and the processes that each needs."""

import itertools
import subprocess
import sys
import time
from collections.abc import Callable

from . import calls, jobs
from .contenders import BEST_TORCH, RMM, Contender
from .turns import Bench
from .worker import PATIENCE_AT_START, Worker

TIGHT_SHARE = 0.95
TORCH_TURNS_A_ROUND = {"torch_empty": 20, "launch_bound_step": 6, "generation": 10}


def _named(workers: list[Worker], *names: str) -> list[Worker]:
    return [worker for worker in workers if worker.name in names]


def _ragged_jobs(bench: Bench, workers: list[Worker], group: str, all_jobs: list[jobs.Job]) -> None:
    # A process of its own sizes the jobs, so that no contender has had more practice.
    *contenders, scout = workers
    for job in all_jobs:
        if not bench.wants(job.name):
            continue
        row, room = f"{group}_{job.name}".removesuffix("_tight"), None
        try:
            batch = scout.ask("workloads.ragged.fit_batch", job, job.peak(bench.card_bytes))
            if group == "tight":
                room = scout.ask("workloads.ragged.rehearse", job, job.shapes(batch)) / TIGHT_SHARE
        except RuntimeError as error:
            bench.results.fail(row, error)
            continue
        bench.compare(row, contenders, job.turns, "ragged.run", job, batch, room)


def ragged(bench: Bench, workers: list[Worker]) -> None:
    _ragged_jobs(bench, workers, "ragged", jobs.RAGGED)


def tight(bench: Bench, workers: list[Worker]) -> None:
    _ragged_jobs(bench, workers, "tight", jobs.TIGHT)


def memory(bench: Bench, workers: list[Worker]) -> None:
    for row in ("largest_batch", "survivors"):
        bench.compare(row, workers, 1, f"pressure.{row}")
    bench.compare("largest_beside_weights", workers, 1, "pressure.largest_batch", True)
    bench.compare("limit", _named(workers, "unipool"), 1, "pressure.limit")
    pair = _named(workers, "native", "unipool")
    bench.compare("busy_allocation", pair, 1, "pressure.busy_allocation")


def full_card(bench: Bench, workers: list[Worker]) -> None:
    bench.compare("full_card_step", workers, 1, "pressure.full_card_step")


def streams(bench: Bench, workers: list[Worker]) -> None:
    for job in jobs.SIDE_STREAMS:
        if bench.wants(job.name):
            row = f"streams_{job.kind}"
            bench.compare(row, workers, job.turns, "ragged.run", job, jobs.SIDE_STREAM_BATCH)


def torch(bench: Bench, workers: list[Worker]) -> None:
    # The host's speed changes within a second, so the turns are short and many.
    for row, turns in TORCH_TURNS_A_ROUND.items():
        bench.compare(row, workers, bench.rounds * turns, f"torch_steps.{row}")
    # RMM's pool would keep these large batches' memory.
    workers = [worker for worker in workers if worker.name not in RMM]
    row = "compute_bound_step"
    bench.compare(row, workers, max(bench.rounds // 2, 1), f"torch_steps.{row}")


def jax(bench: Bench, workers: list[Worker]) -> None:
    for worker in workers:  # all compile at once
        worker.send("worker.prepare", f"jax_steps.{worker.contender.job}", bench.card_bytes)
    ready = bench.gather("jax", workers)
    for job in jobs.JAX:
        pair = [worker for worker in ready if worker.contender.job == job]
        turns = 2 + (bench.rounds // 5 if job == "never_blocking" else bench.rounds)
        bench.take_turns(f"jax_{job}", pair, turns)
        bench.results.publish()
        for worker in pair:
            worker.stop()


def sharing(bench: Bench, workers: list[Worker]) -> None:
    results = bench.results
    uncached, ours, separate = workers
    row = "graph_and_cupy"
    ready = bench.tell(row, [ours, separate], "worker.prepare", f"sharing.{row}")
    bench.take_turns(row, list(ready), 1)
    # Only in separate pools is each part what it would be alone.
    for size in results.samples.pop(f"{row}_larger_part_held", {}).get(separate.name, []):
        results.add(f"{row}_held", "larger_alone", size)
    results.publish()

    # The separate pools go last, since JAX's keeps its memory.
    ready = bench.tell("pipeline", workers, "worker.prepare", "sharing.pipeline")
    bench.take_turns("pipeline", list(ready), 1)
    if uncached.name in results.samples.get("pipeline_held", {}):
        # With no cache, the driver's used bytes are the three frameworks' live bytes.
        for counters in bench.tell("pipeline", [uncached], "worker.counters").values():
            results.add("pipeline_held", "live_bytes", counters["used_peak"])
    results.publish()
    uncached.stop()
    separate.stop()
    bench.compare("lap", [ours], 5, "sharing.lap")


def cupy(bench: Bench, workers: list[Worker]) -> None:
    for row in ("cupy_empty", "cupy_allocator_alone", "cupy_small_operations"):
        bench.compare(row, workers, bench.rounds * 10, f"cupy_calls.{row}")


def pinned(bench: Bench, workers: list[Worker]) -> None:
    for row, turns in (
        ("in_turn", 1),
        ("ragged", 1),
        ("torch_pair", 10 * bench.rounds),
        ("cupy_pair", 10 * bench.rounds),
    ):
        bench.compare(f"pinned_{row}", workers, turns, f"pinned.{row}")


def pinned_steps(bench: Bench, workers: list[Worker]) -> None:
    for row in ("offloading", "data_loader"):
        bench.compare(f"pinned_{row}", workers, 2 * bench.rounds, f"pinned.{row}")


def sites(bench: Bench, workers: list[Worker]) -> None:
    bench.compare("sites_step", workers, 6 * bench.rounds, "torch_steps.launch_bound_step")


def c_calls(bench: Bench, _: list[Worker]) -> None:
    calls.run(bench.results, bench.rounds)


def startup(bench: Bench, _: list[Worker]) -> None:
    program = (
        "from time import perf_counter_ns as now; start = now();"
        "import unipool; unipool.install(); print(now() - start)"
    )
    for _round in range(bench.rounds):
        spent = float(subprocess.check_output([sys.executable, "-c", program]))
        bench.results.add("install", "unipool", spent)
    bench.results.add("install", "allowance", 50e6)
    bench.results.publish()


def _team(framework: str, *names: str) -> list[Contender]:
    return [Contender(name, framework) for name in names]


_TORCH = _team("torch", "unipool", *BEST_TORCH, "native_again")
_CUPY = _team("cupy", "cupy_pool", "unipool", "MemoryAsyncPool", "through_torch", "cupy_pool_again")
_JAX = [Contender(name, "jax", job) for job in jobs.JAX for name in ("bfc", "unipool")]

_PINNED = _team("torch and cupy", "unipool", "native", "native_again")
GROUPS: dict[str, tuple[Callable[[Bench, list[Worker]], None], list[Contender]]] = {
    "ragged": (ragged, _TORCH),
    "tight": (tight, _TORCH),
    "memory": (memory, _team("torch", "unipool", *BEST_TORCH)),
    "full_card": (full_card, _team("torch", "unipool", "unipool_whole_cache", *BEST_TORCH)),
    "streams": (streams, _team("torch", "unipool", "native", "native_again")),
    "torch": (torch, _TORCH),
    "jax": (jax, _JAX),
    "sharing": (sharing, _team("all", "unipool_no_cache", "unipool", "separate_pools")),
    "cupy": (cupy, _CUPY),
    "pinned": (pinned, _PINNED),
    "pinned_steps": (pinned_steps, _PINNED),
    "sites": (sites, _team("torch", "unipool", "unipool_sites")),
    "calls": (c_calls, []),
    "startup": (startup, []),
}


def run(bench: Bench, names: list[str], with_rmm: bool, copies: int = 1) -> None:
    """Starts every process at once, and stops each after its last group.

    A process keeps much of its luck with the host, so the samples of `copies` of each are pooled.
    """
    teams = {
        name: [each for each in GROUPS[name][1] if not each.job or bench.wants(each.job)]
        + (_team(name, *RMM) if with_rmm and name in ("torch", "cupy") else [])
        for name in names
    }
    last_group = {contender: name for name, team in teams.items() for contender in team}
    started = time.monotonic()
    crews = [{contender: Worker(contender) for contender in last_group} for _ in range(copies)]
    everyone = [worker for crew in crews for worker in crew.values()]
    for worker in everyone:
        worker.send("worker.started")
    bench.gather("start", everyone, PATIENCE_AT_START)
    for name, team in teams.items():
        print(f"== {name}, at {time.monotonic() - started:.0f} s", flush=True)
        try:
            GROUPS[name][0](bench, [crew[contender] for crew in crews for contender in team])
        except (RuntimeError, OSError, subprocess.SubprocessError) as error:
            bench.results.fail(name, error)
        for contender, crew in itertools.product(team, crews):
            if last_group[contender] == name:
                crew[contender].stop()
    bench.results.publish()
    print(f"== finished at {time.monotonic() - started:.0f} s")
