"""Runs unipool beside its peers on GPU 0, which it needs to itself."""

import argparse
import importlib.util
import sys
from pathlib import Path

from unipool import _core

from . import chart, groups, recorded, report
from .contenders import Contender
from .groups import GROUPS
from .results import Results
from .turns import Bench


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _variant(text: str) -> Contender:
    name, _, settings = text.partition(":")
    pairs = [setting.partition("=") for setting in settings.split()]
    if not name.isidentifier() or not all(key and equals for key, equals, _ in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not 'NAME:VARIABLE=VALUE VARIABLE=VALUE'")
    # A second process must not hand its memory to the first.
    variables = {"UNIPOOL_NEIGHBOURS": "off"} | {key: value for key, _, value in pairs}
    return Contender(f"unipool:{name}", "", variables=tuple(variables.items()))


def _parser() -> argparse.ArgumentParser:
    usual = ", ".join(name for name, group in GROUPS.items() if group.by_default)
    others = ", ".join(name for name, group in GROUPS.items() if not group.by_default)
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", help=f"default: {usual}. Only when named: {others}")
    add(
        "--jobs",
        metavar="WORDS",
        type=lambda text: _words(text.lower()),
        default=[],
        help="only jobs with these in their names, as in gpt,launch; a named group that has none "
        "of them runs whole",
    )
    add("--rounds", type=int, default=6, help="of the rows that repeat; default: %(default)s")
    add("--copies", type=int, default=1, help="processes of each contender, for host-bound rows")
    add(
        "--also",
        metavar="'NAME:VARIABLE=VALUE ...'",
        type=_variant,
        action="append",
        default=[],
        help="add a unipool with these environment variables; may be repeated",
    )
    add("--without", metavar="PEERS", type=_words, default=[], help="leave these peers out")
    add("--rmm", action="store_true", help="add RMM's allocators to the torch and cupy groups")
    add(
        "--recordings",
        metavar="FOLDER",
        type=Path,
        action="append",
        default=[],
        help="more jobs for the fit group, in the format of tools/bench/recorded.py",
    )
    add("--json", type=Path, default="benchmark.json", help="default: %(default)s")
    add("--chart", metavar="PNG", help="also draw the chart of docs/benchmarks.md")
    return parser


def _parse() -> argparse.Namespace:
    """Finds every mistake before any time is spent on the GPU."""
    parser = _parser()
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"there is no group {unknown.pop()}")
    peers = {each.name for group in GROUPS.values() if group.open_team for each in group.team}
    peers.remove("unipool")
    if unknown := set(arguments.without) - peers:
        parser.error(f"{unknown.pop()} is none of {', '.join(sorted(peers))}")
    if len({each.name for each in arguments.also}) < len(arguments.also):
        parser.error("each --also needs a name of its own")
    arguments.recordings = recorded.find([recorded.FOLDER, *arguments.recordings])
    for path in arguments.recordings.values():
        if path.parent != recorded.FOLDER:
            recorded.read(path)

    names = arguments.groups or [name for name, group in GROUPS.items() if group.by_default]
    jobs = {name: arguments.recordings if name == "fit" else GROUPS[name].jobs for name in names}
    all_jobs = [job for group in jobs.values() for job in group]
    for word in arguments.jobs:
        if not any(word in job for job in all_jobs):
            parser.error(f"{word} is in none of these groups' jobs: {', '.join(all_jobs)}")
    if arguments.jobs and not arguments.groups:
        names = [
            name for name in names if any(word in " ".join(jobs[name]) for word in arguments.jobs)
        ]
    arguments.groups = names
    if arguments.rmm and not importlib.util.find_spec("rmm"):
        print("RMM is not installed, so it is left out", file=sys.stderr)
        arguments.rmm = False
    return arguments


def main() -> None:
    arguments = _parse()
    gpu, gpu_bytes, _ = _core.describe_device(0)
    print(gpu, flush=True)
    results = Results(gpu, arguments.json)
    results.publish()  # fails now if the file cannot be written
    rounds, copies = max(arguments.rounds, 1), max(arguments.copies, 1)
    bench = Bench(results, gpu_bytes, rounds, arguments.jobs, arguments.recordings)
    lineup = groups.Lineup(arguments.also, arguments.without, arguments.rmm, copies)
    groups.run(bench, arguments.groups, lineup)
    for variant in arguments.also:
        print(f"== {variant.name}", report.table(results.medians(), variant.name), sep="\n")
    print("== unipool", report.table(results.medians()), *results.errors, sep="\n", flush=True)
    if arguments.chart:
        chart.draw(results.medians(), gpu, arguments.chart)


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, ValueError, OSError) as error:
        sys.exit(f"bench: {error}")
