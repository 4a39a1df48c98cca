"""Runs unipool beside its peers on GPU 0, which it needs to itself."""

import argparse
import importlib.util
import sys
from pathlib import Path

from unipool import _core

from . import calls, chart, groups, jobs, record, report
from .results import Results
from .turns import Bench


def _words(text: str) -> list[str]:
    words = text.lower().replace(",", " ").split()
    for word in words:
        if not any(word in name for name in jobs.NAMES):
            raise argparse.ArgumentTypeError(f"{word} is in none of {', '.join(jobs.NAMES)}")
    return words


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", help=f"default: all of {', '.join(groups.GROUPS)}")
    add(
        "--jobs",
        metavar="WORDS",
        type=_words,
        help="only jobs with these in their names: gpt,small",
    )
    add("--rounds", type=int, default=10, help="of the rows that repeat; default: %(default)s")
    add(
        "--copies",
        type=int,
        default=1,
        help="processes of each contender; for cupy, streams and the pinned groups",
    )
    add("--rmm", action="store_true", help="add RMM's allocators to the torch and cupy groups")
    add("--record", metavar="FOLDER", type=Path, help="record the ragged jobs' traces instead")
    add("--replay", metavar="TRACE", help="replay a trace instead")
    add("--json", type=Path, default="benchmark.json", help="default: %(default)s")
    add("--chart", metavar="PNG", help="also draw the README's chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - groups.GROUPS.keys():
        parser.error(f"there is no group {unknown.pop()}")
    if arguments.rmm and not importlib.util.find_spec("rmm"):
        print("RMM is not installed, so it is left out", file=sys.stderr)
        arguments.rmm = False
    return arguments


def main() -> None:
    arguments = _parse()
    card, card_bytes, _ = _core.describe_device(0)
    results = Results(card, arguments.json)
    bench = Bench(results, card_bytes, max(arguments.rounds, 1), arguments.jobs)
    if arguments.record:
        chosen = [job for job in jobs.RAGGED if bench.wants(job.name) and not job.held_out]
        if not chosen:
            raise ValueError("--jobs leaves nothing to record; held-out jobs are never recorded")
        return record.record(chosen, card, card_bytes, arguments.record)
    if arguments.replay:
        return calls.replay(results, bench.rounds, arguments.replay)
    groups.run(
        bench, arguments.groups or list(groups.GROUPS), arguments.rmm, max(arguments.copies, 1)
    )
    print(report.table(results.medians()), *results.errors, sep="\n")
    if arguments.chart:
        chart.draw(results.medians(), card, arguments.chart)


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, ValueError, OSError) as error:
        sys.exit(f"bench: {error}")
