"""Runs unipool beside its peers on GPU 0, which it needs to itself."""

import argparse
import sys
from pathlib import Path

from unipool import _core

from . import measure, report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"default: all of {', '.join(measure.GROUPS)}")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--replay", metavar="TRACE", help="replay a trace instead")
    parser.add_argument("--json", default="benchmark.json", help="default: %(default)s")
    parser.add_argument("--chart", metavar="PNG", help="also draw the README's chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - measure.GROUPS.keys():
        parser.error(f"there is no group {unknown.pop()}")

    card = _core.describe_device(0)[0]
    results = measure.Results(card, arguments.rounds, Path(arguments.json))
    if arguments.replay:
        measure.replay(results, arguments.replay)
        results.save()
    else:
        for group in arguments.groups or measure.GROUPS:
            measure.GROUPS[group](results)
            results.save()
    print(report.table(results.medians()), *sorted(set(results.errors)), sep="\n")
    if arguments.chart:
        report.chart(results.medians(), card, arguments.chart)


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, ValueError, OSError) as error:
        sys.exit(f"bench: {error}")
