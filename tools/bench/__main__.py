"""Runs unipool beside its peers on GPU 0, which it needs to itself."""

import argparse
import json
import signal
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

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what is done gets written
    card = _core.describe_device(0)[0]
    results = measure.Results(arguments.rounds)
    try:
        if arguments.replay:
            measure.replay(results, arguments.replay)
        for group in () if arguments.replay else arguments.groups or measure.GROUPS:
            measure.GROUPS[group](results)
    finally:
        medians = results.medians()
        record = {
            "card": card,
            "medians": medians,
            "cache": results.cache,
            "errors": results.errors,
            "samples": results.samples,
        }
        Path(arguments.json).write_text(json.dumps(record, indent=1))
        print(report.table(medians), *sorted(set(results.errors)), sep="\n")
    if arguments.chart:
        report.chart(medians, card, arguments.chart)


if __name__ == "__main__":
    try:
        main()
    except (_core.Error, ValueError, OSError) as error:
        sys.exit(f"bench: {error}")
