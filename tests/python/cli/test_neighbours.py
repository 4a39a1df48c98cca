"""Neighbours as a user sees them. Each test's processes share a device of their own.

neighbours_test.cc has those that are busy, capturing, stopped or killed.
"""

import contextlib
import json
import os
import pty
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers import ROOT, MiB, command, output, program
from neighbour_helpers import MOST

ROOM_TO_START = 2048 * MiB // 16
PROTOCOL, COUNTERS, TRIM, TRIM_IF_WILLING = b"unipoolB", 1, 2, 3
PREVIOUS_PROTOCOL = b"unipoolA"
REPORT_SIZE = 776


@pytest.fixture
def holder(start):
    process = start()
    assert process.use() == "fits"
    return process


def device(**variables):
    return json.loads(output(command("top", "--json", **variables)))["cards"][0]


@pytest.fixture
def slot(start):
    uuid = device()["uuid"]
    return lambda number: f"\0unipool/{os.geteuid()}/{uuid}/{number}"


def new_socket():
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.settimeout(20)
    return made


@contextlib.contextmanager
def impostor(name, behave):
    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection, contextlib.suppress(OSError):
                    behave(connection)

    with new_socket() as listener:
        listener.settimeout(None)  # so that a shutdown ends accept()
        listener.bind(name)
        listener.listen()
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


def report(progress=1, held=MOST, idle=MOST, name=b"impostor", protocol=PROTOCOL, refuses=0):
    head = struct.pack(
        "8s6Q8x32s32sQ", protocol, progress, held, idle, 0, 0, refuses, name, name, 1
    )
    return head.ljust(REPORT_SIZE, b"\0")


def test_a_second_job_gets_the_firsts_idle_memory_unless_either_opts_out(start, holder):
    assert "out of memory" in start(UNIPOOL_NEIGHBOURS="off").use()
    second = start()
    holder("unipool.install(neighbours=False)")
    assert "out of memory" in second.use()
    holder("unipool.install(neighbours=True)")
    assert second.use() == "fits"
    assert holder.reserved() == 0


def test_a_reserve_is_kept_and_named_and_a_newcomers_own_is_asked_for(start, holder):
    reserving = start(UNIPOOL_RESERVE="1GiB")
    assert reserving.use(1800 * MiB) == "fits"
    assert holder.use(900 * MiB) == "fits"
    assert reserving.reserved() == 1024 * MiB
    said = f"Process {reserving.pid} ({Path(sys.executable).name}) uses 1024.00 MiB; its pool "
    said += "holds 1024.00 MiB, of which 1024.00 MiB is idle, and has a reserve"
    # An error waits only briefly for the figures, and the host may be crowded.
    assert any(said in holder.use() for _ in range(20))


def test_a_device_is_known_by_its_uuid_whatever_its_number(start):
    on_second_device = start(FAKE_CUDA_FIRST_GPU="1")
    on_first_device = start()
    assert on_second_device.use() == on_first_device.use() == "fits"
    source = f"import helpers, unipool; helpers.use_device(1); unipool._core.allocate({MOST}, 0, 0)"
    output(program(source, FAKE_CUDA_DEVICES="2", PYTHONPATH=str(ROOT / "tests")))
    assert (on_second_device.reserved(), on_first_device.reserved() >= MOST) == (0, True)


def test_a_newcomer_gets_room_for_its_context_and_its_libraries(start):
    first = start(UNIPOOL_RELEASE_THRESHOLD="100%")
    assert first.use(2048 * MiB) == "fits"
    assert "starting the device" in start(FAKE_CUDA_CONTEXT_MIB="64", UNIPOOL_NEIGHBOURS="0").use(1)
    assert start(FAKE_CUDA_CONTEXT_MIB="64").use(1) == "fits"
    assert first.use(1920 * MiB) == "fits"
    free = "_core.pool_stats(0).device_free"
    assert first(free) < ROOM_TO_START
    # It waits for no more than this, so the rest may still be on its way.
    assert start()(free) >= ROOM_TO_START
    device()  # the thread that gives also answers, so this waits for the rest
    assert first(free) >= MOST


def test_on_plain_memory_only_a_process_itself_releases_its_memory(start):
    first, second = (start(UNIPOOL_POOL="plain") for _ in range(2))
    assert first.use(1000 * MiB) == "fits"
    assert "out of memory" in second.use()
    assert first.reserved() == 1000 * MiB
    first("unipool.trim()")
    assert second.use() == "fits"


def test_children_neither_inherit_the_slot_nor_keep_it_after_a_kill(holder, slot):
    holder("__import__('warnings').simplefilter('ignore')")
    children = [
        holder("os.fork() or os._exit(time.sleep(60) or 0)"),
        holder("os.posix_spawnp('sleep', ['sleep', '60'], os.environ)"),
    ]
    try:
        with new_socket() as caller:
            caller.connect(slot(1))
        holder.kill()
        assert device()["processes"] == []
        with new_socket() as successor:
            successor.bind(slot(1))
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)


def test_with_nowhere_to_meet_a_program_runs_silently_on_its_own(start, slot):
    with contextlib.ExitStack() as slots:
        for number in range(1, 129):
            slots.enter_context(new_socket()).bind(slot(number))
        alone = start()
        assert alone.use() == "fits"
        assert "out of memory" in start().use()
    alone("__import__('resource').setrlimit(7, (0, 0))")  # no more descriptors
    assert "out of memory" in alone.use(4096 * MiB)


def test_one_that_never_gives_up_its_turn_costs_only_a_wait(start, holder, slot):
    with new_socket() as stopped:
        stopped.bind(slot(0))
        assert start().use() == "fits"


def test_a_process_that_nobody_asks_is_never_woken_and_takes_no_signals(holder):
    tasks = Path(f"/proc/{holder.pid}/task").glob("*/status")
    (listener,) = (task for task in tasks if "unipool-listen" in task.read_text())

    def field(name):
        return listener.read_text().partition(f"\n{name}:")[2].split()[0]

    holder("time.sleep(0.2)")
    before = field("voluntary_ctxt_switches")
    holder("[use(1 << 20) and time.sleep(0.01) for _ in range(30)]")
    assert field("voluntary_ctxt_switches") == before
    assert int(field("SigBlk"), 16) >> (signal.SIGINT - 1) & 1


def test_a_caller_that_talks_nonsense_or_says_nothing_gets_nothing(holder, slot):
    trim = struct.pack("8sQQ", PROTOCOL, TRIM, 0)
    other_version, other_topic = PREVIOUS_PROTOCOL + trim[8:], struct.pack("8sQQ", PROTOCOL, 4, 0)
    with new_socket() as silent:
        silent.connect(slot(1))
        for message in (b"", b"?", trim[:-1], trim + b"\0", other_version, other_topic):
            with new_socket() as caller:
                caller.connect(slot(1))
                caller.send(message)
                assert caller.recv(4096) == b""
        with new_socket() as deaf:  # answering it would raise SIGPIPE
            deaf.connect(slot(1))
            deaf.shutdown(socket.SHUT_RD)
            deaf.send(struct.pack("8sQQ", PROTOCOL, COUNTERS, 0))
            assert device()["processes"][0]["held"] >= MOST
        with new_socket() as caller:
            caller.connect(slot(1))
            caller.send(trim)
            assert len(caller.recv(4096)) == REPORT_SIZE
    assert holder.reserved() == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_neither_answered_nor_believed(holder, slot):
    os.seteuid(65534)
    try:
        caller, squatter = new_socket(), new_socket()
        name = slot(1).replace("/65534/", "/0/")
        caller.connect(name)
        squatter.bind(name + "0")
        squatter.listen()
    finally:
        os.seteuid(0)
    with caller, squatter:
        assert caller.recv(4096) == b""
        assert [process["pid"] for process in device()["processes"]] == [holder.pid]
        assert squatter.accept()[0].recv(4096) == b""


def test_neighbours_that_hang_babble_or_differ_share_one_wait(start, slot):
    def answering(*messages):
        def behave(connection):
            for message in messages:
                connection.recv(4096)
                connection.send(message)
            while connection.recv(4096):
                pass

        return behave

    def babbling(connection):
        connection.send(report())
        connection.recv(4096)
        connection.recv(4096)
        while True:
            connection.send(report(progress=2))

    behaviours = [
        answering(),
        answering(report()),
        answering(report(protocol=PREVIOUS_PROTOCOL)),
        answering(report()[:-1]),
        answering(report(idle=2**64 - 1)),
        answering(report(), b"\xff" * REPORT_SIZE),
        answering(report(name=b"\x1b[2J\n%s" + b"\xff" * 32, held=2**40)),
        babbling,
    ]
    with contextlib.ExitStack() as impostors:
        for number, behave in enumerate(behaviours, 1):
            impostors.enter_context(impostor(slot(number), behave))
        assert start(UNIPOOL_NEIGHBOURS="off").use() == "fits"
        message = start(UNIPOOL_WAIT="400ms").use()
        assert "out of memory" in message
        assert message.isprintable() and message.isascii()
        table = output(command("top"))
    assert "?[2J?%s??" in table and "\x1b" not in table


def test_top_shows_each_process_beside_other_programs_and_makes_no_context(start):
    apart = start(UNIPOOL_NEIGHBOURS="off")
    apart(f"take({128 * MiB})")
    ours = start("\x1b]0;title\a", UNIPOOL_LIMIT="1GiB")
    ours(f"take({64 * MiB}), take({32 * MiB}, 'cupy'), use({256 * MiB})")
    shown = device(FAKE_CUDA_CONTEXT_MIB="4096")  # with which no context could be made
    (process,) = shown.pop("processes")
    assert process.pop("command").endswith(" ?]0;title?")
    assert process == {
        "pid": ours.pid,
        "answers": True,
        "held": 352 * MiB,
        "frameworks": {"torch": 64 * MiB, "cupy": 32 * MiB},
        "asleep": 0,
        "idle": 256 * MiB,
        "reserve": 0,
        "limit": 1024 * MiB,
    }
    assert (shown["other"], shown["free"]) == (128 * MiB, 1568 * MiB)
    _, _, row, others = (" ".join(line.split()) for line in output(command("top")).splitlines())
    assert row.endswith("352.00 MiB 256.00 MiB 1.00 GiB torch 64.00 MiB, cupy 32.00 MiB")
    assert others == "contexts and other programs 128.00 MiB"
    assert ours.reserved() == 352 * MiB


def test_top_refreshes_in_a_terminal_until_it_is_interrupted(holder):
    ours, theirs = pty.openpty()
    # A shell's background job ignores the interrupt, and so would its children.
    interruptible = ["env", "--default-signal=INT", sys.executable]
    with subprocess.Popen([*interruptible, "-m", "unipool", "top"], stdout=theirs) as top:
        os.close(theirs)
        screens = b""
        while screens.count(b" %d " % holder.pid) < 2:
            screens += os.read(ours, 4096)
        top.send_signal(signal.SIGINT)
    os.close(ours)
    assert (top.returncode, screens.count(b"\x1b[H") >= 2) == (130, True)


def test_trim_asks_one_process_or_all(start):
    one, other = start(), start(UNIPOOL_RESERVE="64MiB")
    assert one.use(512 * MiB) == other.use(256 * MiB) == "fits"
    said = output(command("trim", one.pid))
    assert said == f"GPU 0: process {one.pid} released 512.00 MiB and holds 0 B\n"
    assert (one.reserved(), other.reserved()) == (0, 256 * MiB)
    assert "holds 64.00 MiB; its reserve is 64.00 MiB" in output(command("trim"))
    os.kill(one.pid, signal.SIGSTOP)
    for pid, words in ((one.pid, "does not answer"), (os.getpid(), "not one of"), (0, "from 1")):
        result = command("trim", pid)
        assert (result.returncode, words in result.stdout + result.stderr) == (1, True)


def test_by_default_a_second_job_cannot_take_what_a_trainer_needs_next(start, by_default):
    trainer, second = start(), start()
    trainer(f"unipool.install(), take({300 * MiB})")
    assert trainer.use(1000 * MiB) == "fits"
    while second.use(100 * MiB) == "fits":
        second(f"take({100 * MiB})")
    assert trainer.use(1000 * MiB) == "fits"
    remedy = f"`unipool trim {trainer.pid}`, or start that job with UNIPOOL_NEIGHBOURS=on."
    assert any(remedy in second.use(500 * MiB) for _ in range(20))
    assert any(remedy in start(FAKE_CUDA_CONTEXT_MIB="500").use(1) for _ in range(5))
    output(command("trim", trainer.pid))
    assert second.use(500 * MiB) == "fits"


def test_a_job_refuses_a_request_that_comes_all_the_same(start, by_default, slot):
    job = start()
    assert job.use() == "fits"
    with new_socket() as caller:
        caller.connect(slot(1))
        caller.send(struct.pack("8sQQ", PROTOCOL, TRIM_IF_WILLING, 10**9))
        assert len(caller.recv(4096)) == REPORT_SIZE
        assert caller.recv(4096) == b""
    assert job.reserved() >= MOST


def test_one_that_refuses_is_neither_asked_nor_waited_for(start, slot):
    topics = set()

    def refusing(connection):
        while question := connection.recv(4096):
            topics.add(struct.unpack("8sQQ", question)[1])
            connection.send(report(refuses=1))

    assert start(UNIPOOL_NEIGHBOURS="off").use() == "fits"
    with impostor(slot(1), refusing):
        assert "out of memory" in start().use()
    assert topics == {COUNTERS}
