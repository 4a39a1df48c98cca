"""The `unipool` command."""

import argparse
import sys

from .. import _core
from . import run


def _perform(arguments: argparse.Namespace) -> int:
    """Each command imports only what it needs, so that `run` starts quickly."""
    match arguments.command:
        case "run":
            return run.main(arguments, arguments.program)
        case "demo":
            from . import demo

            return demo.main()
        case "doctor":
            from . import doctor

            return doctor.main(as_json=arguments.json)
        case "top":
            from . import top

            return top.show(as_json=arguments.json)
        case "trim":
            from . import top

            return top.trim(arguments.pid)
        case "plot":
            try:
                from ..profiler import plot
            except ImportError as error:
                remedy = "install it with: pip install 'unipool[plot]'"
                raise _core.Error(f"{error}; {remedy}") from None
            plot.main(arguments.trace, arguments.output, arguments.device, arguments.by)
        case "report":
            from ..report import from_trace

            from_trace.main(arguments.trace, arguments.output, arguments.device)
        case "export":
            from ..profiler import pprof

            pprof.main(arguments.trace, arguments.output, arguments.device)
        case "build":
            from .. import _torch_build

            try:
                torch = _torch_build.Torch.installed()
            except ImportError as error:
                raise _core.Error(f"there is nothing to build without PyTorch: {error}") from None
            print(_torch_build.find_or_build(torch, for_every_user=True))
        case "path":
            print(_core.PACKAGE)
    return 0


def _device(text: str) -> int:
    if text.strip().lower() in ("host", "-1"):
        return -1
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a GPU's number nor host")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="unipool", description="One CUDA memory pool for every framework in a process."
    )
    parser.add_argument("--version", action="version", version=_core.__version__)
    commands = parser.add_subparsers(required=True, dest="command", metavar="command")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    run.add_flags(command("run", "run a command or a Python script, unchanged, on the shared pool"))
    command("demo", "let the installed frameworks take turns, without unipool and with it")
    doctor = command("doctor", "check the driver, the options and each installed framework")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    plot = command("plot", "draw a trace, or one of RMM's logs")
    plot.add_argument(
        "--by", choices=("framework", "tag", "line"), default="framework", type=str.lower
    )
    export = command("export", "write a trace as a pprof profile, for flame graphs")
    report = command("report", "explain a trace's memory, in a summary and an HTML page")
    readers = {plot: "memory.png", export: "memory.pb.gz", report: "trace.html"}
    for reader, output in readers.items():
        reader.add_argument("trace")
        reader.add_argument("-o", "--output", default=output, help="default: %(default)s")
        reader.add_argument(
            "--device", type=_device, help="a number, or host; default: the trace's first GPU"
        )
    top = command("top", "show what each process holds of each device")
    top.add_argument("--json", action="store_true", help="print the figures once, as JSON")
    trim = command("trim", "ask running programs to release their idle memory")
    trim.add_argument("pid", type=int, nargs="?", help="default: all of your own")
    command("build", "compile the PyTorch allocator ahead of time, as for a container image")
    command(
        "path", "print the folder with the library, its headers, and CMake and pkg-config files"
    )
    return parser


def main() -> int:
    words, program = sys.argv[1:], list[str]()
    try:
        if words[:1] == ["run"]:
            words[1:], program = run.split(words[1:])
        return _perform(_parser().parse_args(words, argparse.Namespace(program=program)))
    except (_core.Error, ValueError, OSError) as error:
        print(f"unipool: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
