"""The groups of rows, and the processes that each needs."""

import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from . import calls, jobs, report
from .contenders import BEST_TORCH, MAPPED, RMM, Contender
from .turns import Bench
from .worker import TIMEOUT_AT_START, Worker

# At this size the host is the bottleneck of some jobs, and the GPU of others.
STEPS_PEAK = 8 << 30
TIGHT_SHARE_OF_GPU, TIGHT_SHARE_OF_ROOM = 0.15, 0.95
STEPS_JOBS = [*(job.name for job in jobs.STEPS), "prepared"]
TORCH_TURNS_A_ROUND = {"torch_empty": 20, "launch_bound_step": 6, "generation": 10}
SLEEP_ROWS = ["dropped", "graphs", "kept"]
MEMORY_ROWS = ["survivors", "limit", "busy_allocation"]


def _named(workers: list[Worker], *names: str) -> list[Worker]:
    """With the variants of unipool, if that is named."""
    return [worker for worker in workers if worker.name.partition(":")[0] in names]


def _chosen(bench: Bench, all_jobs: list[jobs.Job]) -> list[jobs.Job]:
    names = bench.choose([job.name for job in all_jobs])
    return [job for job in all_jobs if job.name in names]


def _scout(workers: list[Worker]) -> Worker:
    """The one that sizes a job for all."""
    return (_named(workers, "native") or workers)[0]


def fit(bench: Bench, workers: list[Worker]) -> None:
    for name in bench.choose(bench.recordings):
        bench.compare(f"fit_{name}", workers, 1, "fit.measure", bench.recordings[name])


def steps(bench: Bench, workers: list[Worker]) -> None:
    chosen = bench.choose(STEPS_JOBS)
    # All keep their memory between turns, and some hold twice what is live.
    peak = min(STEPS_PEAK, bench.gpu_bytes / (2.3 * len(workers)))
    for job in (job for job in jobs.STEPS if job.name in chosen):
        row = f"steps_{job.name}".removesuffix("_ragged")
        # The libraries load side by side, rather than first in the scout and then in the rest.
        ready = list(bench.tell(row, workers, "workloads.ragged.rehearse", job, job.shapes(2, 1)))
        # In decoding, the native allocator holds five times what is live.
        share = 0.5 if job.kind == "decoding" else 1
        scouts = [_scout(ready)] if ready else []
        sized = bench.tell(row, scouts, "workloads.ragged.fit_batch", job, share * peak)
        for batch in sized.values():
            bench.compare(row, ready, 1 + bench.rounds, "steps.series", job, batch)
    if "prepared" in chosen:
        bench.compare("prepared_step", workers, bench.rounds, "steps.prepared")


def full_gpu(bench: Bench, workers: list[Worker]) -> None:
    bench.compare("full_gpu", workers, max(bench.rounds // 3, 1), "steps.full_gpu")


def busy(bench: Bench, workers: list[Worker]) -> None:
    bench.compare("busy_decoding", workers, 2 * bench.rounds, "steps.busy_decoding")


def tight(bench: Bench, workers: list[Worker]) -> None:
    scout, peak = _scout(workers), TIGHT_SHARE_OF_GPU * bench.gpu_bytes
    for job in _chosen(bench, jobs.TIGHT):
        row = f"tight_{job.kind}"
        try:
            batch = scout.ask("workloads.ragged.fit_batch", job, peak)
            live = scout.ask("workloads.ragged.rehearse", job, job.shapes(batch))
        except RuntimeError as error:
            bench.results.fail(row, error)
            continue
        bench.compare(row, workers, 1, "ragged.in_room", job, batch, live / TIGHT_SHARE_OF_ROOM)


def largest_batch(bench: Bench, workers: list[Worker]) -> None:
    bench.compare("largest_batch", workers, 1, "pressure.largest_batch")


def memory(bench: Bench, workers: list[Worker]) -> None:
    teams = {
        "limit": _named(workers, "unipool"),
        "busy_allocation": _named(workers, "unipool", "native"),
    }
    for row in bench.choose(MEMORY_ROWS):
        bench.compare(row, teams.get(row, workers), 1, f"pressure.{row}")


def streams(bench: Bench, workers: list[Worker]) -> None:
    for job in _chosen(bench, jobs.SIDE_STREAMS):
        turns = 2 * job.steps // jobs.SIDE_STREAM_STEPS_A_TURN
        row = f"streams_{job.kind}"
        bench.compare(row, workers, turns, "ragged.in_turns", job, jobs.SIDE_STREAM_BATCH)


def torch(bench: Bench, workers: list[Worker]) -> None:
    # The host's speed changes within a second, so the turns are short and many.
    for row in bench.choose(TORCH_TURNS_A_ROUND):
        bench.compare(row, workers, bench.rounds * TORCH_TURNS_A_ROUND[row], f"torch_steps.{row}")


def jax(bench: Bench, workers: list[Worker]) -> None:
    for worker in workers:  # all compile at once
        worker.send("worker.prepare", f"jax_steps.{worker.contender.job}", bench.gpu_bytes)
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
    ours, separate = workers[:2]
    row = "graph_and_cupy"
    ready = bench.tell(row, [ours, separate], "worker.prepare", f"sharing.{row}")
    bench.take_turns(row, list(ready), 1)
    # Only in separate pools is each part what it would be alone.
    for size in results.samples.pop(f"{row}_larger_part_held", {}).get(separate.name, []):
        results.add(f"{row}_held", "larger_alone", size)
    results.publish()

    # The separate pools go last, since JAX's keeps its memory.
    bench.compare("pipeline", [ours, separate], 1, "sharing.pipeline")
    separate.stop()
    bench.compare("lap", [ours], 5, "sharing.lap")


def cupy(bench: Bench, workers: list[Worker]) -> None:
    for row in ("cupy_empty", "cupy_allocator_alone", "cupy_small_operations"):
        bench.compare(row, workers, bench.rounds * 10, f"cupy_calls.{row}")


def pinned(bench: Bench, workers: list[Worker]) -> None:
    for row, turns in (
        ("in_turn", 1),
        ("ragged", 1),
        ("checkpoint", 1),
        ("copies", 2 * bench.rounds),
        ("reuse", 10 * bench.rounds),
        ("torch_pair", 10 * bench.rounds),
        ("cupy_pair", 10 * bench.rounds),
    ):
        bench.compare(f"pinned_{row}", workers, turns, f"pinned.{row}")


def pinned_steps(bench: Bench, workers: list[Worker]) -> None:
    for row in ("offloading", "data_loader"):
        bench.compare(f"pinned_{row}", workers, 2 * bench.rounds, f"pinned.{row}")


def regions(bench: Bench, workers: list[Worker]) -> None:
    inside, outside = _named(workers, "unipool"), _named(workers, "unipool_no_region", "native")
    row = "regions_step"
    ready = bench.tell(row, inside, "worker.prepare", "regions.step")
    ready |= bench.tell(row, outside, "worker.prepare", "torch_steps.launch_bound_step")
    bench.take_turns(row, [worker for worker in workers if worker in ready], 6 * bench.rounds)
    for row in bench.choose(SLEEP_ROWS):
        bench.compare(f"regions_{row}", inside[:1], 3, f"regions.{row}")


def sites(bench: Bench, workers: list[Worker]) -> None:
    bench.compare("sites_step", workers, 6 * bench.rounds, "torch_steps.launch_bound_step")


def with_report(bench: Bench, workers: list[Worker]) -> None:
    bench.compare("report_step", workers, 6 * bench.rounds, "torch_steps.launch_bound_step")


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


@dataclass(frozen=True)
class Group:
    run: Callable[[Bench, list[Worker]], None]
    team: list[Contender] = field(default_factory=list)
    jobs: Collection[str] = ()
    by_default: bool = True
    open_team: bool = True  # contenders may be added and left out


_TORCH = _team("torch", "unipool", *BEST_TORCH)
_BOTH_SOURCES = _TORCH + _team("torch", MAPPED)
_CUPY = _team("cupy", "unipool", "cupy_pool", "MemoryAsyncPool", "through_torch", "cupy_pool_again")
_JAX = [Contender(name, "jax", job) for job in jobs.JAX for name in ("bfc", "unipool")]
_PINNED = _team("torch and cupy", "unipool", "native", "native_again")
# Naming a region slows a process's later allocations, so no other group may share this one.
_REGIONS = [
    Contender("unipool", "torch", variables=(("UNIPOOL_NEIGHBOURS", "off"),)),
    *_team("torch", "unipool_no_region", "native"),
]

GROUPS = {
    "fit": Group(fit, _team("torch", "unipool", MAPPED, "native", "expandable_segments")),
    "steps": Group(steps, _BOTH_SOURCES, STEPS_JOBS),
    "full_gpu": Group(full_gpu, _BOTH_SOURCES),
    "busy": Group(busy, _BOTH_SOURCES),
    "torch": Group(torch, _TORCH + _team("torch", "native_again"), TORCH_TURNS_A_ROUND),
    "streams": Group(
        streams,
        _team("torch", "unipool", "native", "native_again"),
        [job.name for job in jobs.SIDE_STREAMS],
    ),
    "memory": Group(memory, _TORCH, MEMORY_ROWS),
    "cupy": Group(cupy, _CUPY),
    "calls": Group(c_calls, open_team=False),
    "sharing": Group(sharing, _team("all", "unipool", "separate_pools"), open_team=False),
    "jax": Group(jax, _JAX, jobs.JAX, open_team=False),
    "pinned": Group(pinned, _PINNED),
    "regions": Group(regions, _REGIONS, SLEEP_ROWS, open_team=False),
    "startup": Group(startup, open_team=False),
    "tight": Group(tight, _BOTH_SOURCES, [job.name for job in jobs.TIGHT], by_default=False),
    "largest_batch": Group(largest_batch, _BOTH_SOURCES, by_default=False),
    "pinned_steps": Group(pinned_steps, _PINNED, by_default=False),
    "sites": Group(
        sites, _team("torch", "unipool", "unipool_sites"), by_default=False, open_team=False
    ),
    "report": Group(
        with_report, _team("torch", "unipool", "unipool_report"), by_default=False, open_team=False
    ),
}


@dataclass(frozen=True)
class Lineup:
    """How the teams differ from the usual ones."""

    variants: list[Contender]
    without: list[str]
    with_rmm: bool
    copies: int  # a process keeps much of its luck with the host, so several can be pooled

    def team(self, bench: Bench, name: str) -> list[Contender]:
        group = GROUPS[name]
        if not group.open_team:
            return [
                each for each in group.team if not each.job or each.job in bench.choose(group.jobs)
            ]
        framework = group.team[0].framework
        return [
            *(each for each in group.team if each.name not in self.without),
            *(replace(each, framework=framework) for each in self.variants),
            *(_team(name, *RMM) if self.with_rmm and name in ("torch", "cupy") else []),
        ]


def run(bench: Bench, names: list[str], lineup: Lineup) -> None:
    """Starts every process at once, and stops each after its last group."""
    teams = {name: lineup.team(bench, name) for name in names}
    last_group = {contender: name for name, team in teams.items() for contender in team}
    started = time.monotonic()
    crews = [{each: Worker(each) for each in last_group} for _ in range(lineup.copies)]
    everyone = [worker for crew in crews for worker in crew.values()]
    for worker in everyone:
        worker.send("worker.started")
    bench.gather("start", everyone, TIMEOUT_AT_START)
    for name, team in teams.items():
        print(f"== {name}, at {time.monotonic() - started:.0f} s", flush=True)
        for worker in everyone:
            worker.losses = 0
        earlier = set(bench.results.samples)
        try:
            GROUPS[name].run(bench, [crew[contender] for crew in crews for contender in team])
        except Exception as error:  # the other groups can still run
            bench.results.fail(name, error)
        bench.results.publish()
        medians = bench.results.medians()
        if verdicts := report.table({row: medians[row] for row in medians if row not in earlier}):
            print(verdicts, flush=True)
        for contender, crew in itertools.product(team, crews):
            if last_group[contender] == name:
                crew[contender].stop()
    print(f"== finished at {time.monotonic() - started:.0f} s", flush=True)
