"""Sites, tags, holders() and on_shortage(), against the fake driver."""

import asyncio
import contextvars
import ctypes
import functools
import gc
import os
import sys
import threading
import weakref

import pytest
from cupy_on_fake_driver import import_cupy
from helpers import (
    FAKE_DRIVER,
    GiB,
    MiB,
    build_library,
    command,
    output,
    program,
    torch_on_fake_driver,
    use_device,
)
from versions import on_each

import unipool
from unipool import _core, frameworks

isolated = pytest.mark.isolated(**FAKE_DRIVER)


def take(size, owner="c"):
    """Allocates without the GIL, from frames that are unipool's and so count as a framework's."""
    use_device()
    return functools.partial(_core.allocate, size, _core.owner(owner), 0)


def here():
    return sys._getframe(1).f_lineno


def holder_of(size, **options):
    (found,) = (holder for holder in unipool.holders(**options) if holder.size == size)
    return found


def tags():
    return {holder.size: holder.tag for holder in unipool.holders()}


def compiled(source, file, **names):
    exec(compile(source, file, "exec"), names)
    return names


NATIVE = """
#include <pthread.h>
#include <unipool/unipool.h>
static void *run(void *owner) { void *p; unipool_alloc_as(&p, 77, 0, 0, *(int *)owner); return p; }
void allocate_on_new_thread(int owner) {
  pthread_t thread;
  pthread_create(&thread, 0, run, &owner);
  pthread_join(thread, 0);
}
void allocate_for_ever(void) { for (int owner = 0;;) unipool_free(run(&owner), 0); }
"""


def build_native(folder):
    flags = f"-I{_core.PACKAGE}/include", _core.path()
    return str(build_library(folder / "native.so", NATIVE, *flags))


@isolated
def test_a_site_is_the_users_innermost_line_with_its_callers():
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = "/scratch/compiled/"
    take(1)()
    assert "UNIPOOL_SITES=on" in str(unipool.holders())
    unipool.install(sites=True)
    assert holder_of(1).line is None

    def make(size):
        return take(size)(), here()

    first, (_, line) = here(), make(100)
    second, _ = here(), make(200)
    found = holder_of(300)
    assert found == unipool.Holder("c", None, __file__, line, "make", 300, 2)
    name = sys._getframe().f_code.co_name
    for size, caller in ((100, first), (200, second)):
        assert holder_of(size, depth=2).callers == ((__file__, caller, name),)
    assert holder_of(301, depth=0).count == 3

    library = compiled("def run(work):\n  work()", "/env/site-packages/library/a.py")
    library["run"](take(400)), (line := here())
    assert (holder_of(400).file, holder_of(400).line) == (__file__, line)
    compiled("work()", "/scratch/compiled/ab/cab.py", work=take(450))
    assert holder_of(450).file == __file__
    thread = threading.Thread(target=library["run"], args=[take(500)])
    thread.start()
    thread.join()
    assert (holder_of(500).file, holder_of(500).line) == ("/env/site-packages/library/a.py", 2)

    class Constructed:
        def __init__(self, size):
            _, self.line = take(size)(), here()

    def recurse(depth):
        return recurse(depth - 1) if depth else [Constructed(2) for _ in range(300)]

    assert recurse(400)[0].line == holder_of(600).line
    assert len(unipool.holders(depth=99)[0].callers) == 15

    # As a notebook's cells do, these get each other's addresses.
    for cell in range(1000, 1100):
        compiled("\n" * (cell % 7) + "work()", f"/é\udcff/{cell}.py", work=take(cell))
    cells = {h.size: (h.file, h.line) for h in unipool.holders() if h.size >= 1000}
    assert cells == {cell: (f"/é?/{cell}.py", cell % 7 + 1) for cell in range(1000, 1100)}

    unipool.install(sites=False)
    take(10)()
    assert holder_of(11).line is None


@isolated
def test_tags_nest_and_follow_threads_tasks_and_generators():
    @unipool.tag("function")
    def function(size):
        take(size)()
        raise KeyError

    for number in range(100):  # enough for every kind of node in the context's map
        contextvars.ContextVar(str(number)).set([number])
    with unipool.tag("outer"):
        with pytest.raises(KeyError):
            function(1)
        take(2)()
        thread = threading.Thread(target=lambda: take(3)())
        thread.start()
        thread.join()
        _core.check(_core.library.unipool_push_tag(b"from c"))
        take(4)()
        _core.check(_core.library.unipool_pop_tag())
    assert tags() == {1: "outer/function", 2: "outer", 3: None, 4: "outer/from c"}

    @unipool.tag("batches")
    def batches():
        with unipool.tag("epoch"):
            size = yield
            take(size)()
            try:
                yield
            finally:
                take(11)()

    running = batches()
    next(running)
    with unipool.tag("consumer"):
        running.send(10)
        take(12)()
    running.close()
    assert (tags()[10 + 11], tags()[12]) == ("batches/epoch", "consumer")

    def undecorated():
        with unipool.tag("loader"):
            yield

    def close_inside(name, generator, size):
        with unipool.tag(name):
            generator.close()
            take(size)()

    next(running := undecorated())
    close_inside("step", running, 13)
    contextvars.Context().run(next, running := undecorated())
    contextvars.Context().run(close_inside, "elsewhere", running, 14)
    assert (tags()[13], tags()[14]) == ("loader/step", "elsewhere")

    @unipool.tag("tokens")
    async def tokens():
        with unipool.tag("first"):
            yield take(32)()
        yield take(30)()

    async def request(name, size):
        with unipool.tag(name):
            await asyncio.sleep(0)
            take(size)()
            await asyncio.sleep(0)
            await asyncio.to_thread(take(size))

    @unipool.tag("server")
    async def serve():
        await asyncio.gather(request("a", 100), request("b", 200))
        async for _ in (stream := tokens()):
            take(31)()
            await anext(stream)

    asyncio.run(serve())
    assert [tags()[size] for size in (200, 400, 32, 30, 31)] == [
        "server/a",
        "server/b",
        "server/tokens/first",
        "server/tokens",
        "server",
    ]

    for number in range(40_000):
        with unipool.tag(f"request {number}"):
            pass
    with unipool.tag("last"):
        take(999)()
    assert (tags()[999], tags()[200]) == ("last", "server/a")
    for bad, error in ((print, TypeError), ("", ValueError), ("a\0b", ValueError)):
        with pytest.raises(error, match="tag"):
            unipool.tag(bad)
    for bad in (threading.Thread, staticmethod(print), classmethod(print), property(print)):
        with pytest.raises(TypeError, match="directly on a function"):
            unipool.tag("name")(bad)


def test_holders_subtract_and_print_text_as_text():
    def holders(*rows):
        return unipool.Holders(
            unipool.Holder("torch", tag, "a.py", 3, "<module>", size, count)
            for tag, size, count in rows
        )

    tag = "<b>$x$\n\x1b[2J"
    before = holders(("same", 5, 1), ("gone", 2048, 2), (tag, MiB, 1))
    change = holders(("same", 5, 1), (tag, 4 * MiB, 4)) - before
    assert change == holders((tag, 3 * MiB, 3), ("gone", -2048, -2))
    assert str(change).splitlines() == [
        "     size  count  framework  tag              line",
        r" 3.00 MiB      3  torch      <b>$x$\n\x1b[2J  a.py:3 in <module>",
        "-2.00 KiB     -2  torch      gone             a.py:3 in <module>",
    ]
    assert "<td>&lt;b&gt;$x$" in change[:1]._repr_html_()
    assert "in &lt;module&gt;</td>" in change._repr_html_()
    many = holders(*((str(number), 1, 1) for number in range(25)))
    assert str(many).splitlines()[-1].split() == ["5", "B", "5", "(5", "more)"]


@isolated
def test_a_thread_with_no_frames_gets_a_guess_while_another_holds_the_gil(tmp_path):
    allocate_on_new_thread = ctypes.PyDLL(build_native(tmp_path)).allocate_on_new_thread
    unipool.install(sites=True, wait="50ms")
    take(1, "jax")(), (line := here())
    with unipool.tag("dispatch"):
        for owner in ("jax", "solver"):
            allocate_on_new_thread(_core.owner(owner))
    found = {h.framework: (h.tag, h.line, h.function) for h in unipool.holders() if h.size == 77}
    guess = ("dispatch", line, f"{sys._getframe().f_code.co_name} (or later)")
    assert found == {"jax": guess, "solver": (None, None, None)}

    called = threading.Event()
    _core.library.unipool_adapter_limit_owner(0, _core.owner("solver"), ctypes.c_uint64(100))
    with unipool.on_shortage(lambda *_: called.set()):
        allocate_on_new_thread(_core.owner("solver"))
        assert unipool.stats().failures == 1
        assert called.wait(20)


@isolated
def test_a_callback_may_free_raise_allocate_and_leave():
    unipool.install(limit="256MiB")
    assert unipool.stats().available == 256 * MiB
    cache, calls, raised = [take(160 * MiB)()], [], []
    sys.unraisablehook = lambda caught: raised.append(caught.exc_type)

    def evict(device, size):
        calls.append((device, size))
        _core.free(cache.pop(), 0)
        registration.remove()

    with unipool.on_shortage(lambda *_: take(200 * MiB)()):
        registration = unipool.on_shortage(evict)
        take(170 * MiB)()
    assert (calls, raised) == ([(0, 170 * MiB)], [MemoryError])
    with pytest.raises(MemoryError, match="UNIPOOL_SITES=on"):
        take(170 * MiB)()
    assert (len(calls), len(raised)) == (1, 1)
    with pytest.raises(TypeError, match="device, size"):
        unipool.on_shortage(None)
    with pytest.raises(TypeError, match="cannot await"):
        unipool.on_shortage(asyncio.sleep)

    unipool.install(wait="50ms")
    held = threading.Lock()
    with held, unipool.on_shortage(lambda *_: held.acquire()), pytest.raises(MemoryError):
        take(170 * MiB)()


def test_exit_is_silent_while_daemon_threads_allocate(tmp_path):
    result = program(
        """
        import atexit, ctypes, os, sys, threading, time, unipool
        from unipool import _core
        atexit.register(_core.allocate, 1, 0, 0)
        unipool.install(sites=True, limit="64MiB")
        unipool.on_shortage(lambda *_: time.sleep(0.001))
        _core.allocate(40 << 20, 0, 0)

        @unipool.tag("daemon")
        def run_short():
            while True:
                try: _core.allocate(40 << 20, 0, 0)
                except MemoryError: pass

        class Lingers:  # after Python has freed the daemons' frames
            def __del__(self, sleep=time.sleep): sleep(0.1)

        for work in (run_short, ctypes.CDLL(os.environ["NATIVE"]).allocate_for_ever):
            threading.Thread(target=work, daemon=True).start()
        sys.lingers = Lingers()
        time.sleep(0.05)
        """,
        NATIVE=build_native(tmp_path),
        PYTHONMALLOC="debug",
        **FAKE_DRIVER,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_an_unknown_python_keeps_its_tags_and_says_what_it_lacks():
    result = program(
        """
        import sys, types, unipool
        from unipool import _core
        from unipool.profiler import sites
        version = types.SimpleNamespace(minor=99)
        sites.sys = types.SimpleNamespace(**vars(sys) | {"version_info": version})
        unipool.install(sites=True)
        with unipool.tag("kept"): _core.allocate(1, 0, 0)
        print(unipool.holders()[0].tag, unipool.holders()[0].line)
        """,
        **FAKE_DRIVER,
    )
    assert output(result) == "kept None\n"
    assert "records no sites" in result.stderr


def test_run_turns_sites_on():
    source = "import unipool\nunipool._core.allocate(5, 0, 0); print(unipool.holders())"
    printed = output(command("run", "--sites", "-c", source, **FAKE_DRIVER))
    assert printed.splitlines()[1].split() == ["5", "B", "1", "c", "<string>:2", "in", "<module>"]


@pytest.mark.skipif(not os.path.isdir(torch_on_fake_driver()["PYTHONPATH"]), reason="needs PyTorch")
@pytest.mark.isolated(**torch_on_fake_driver())
def test_torch_gives_lines_on_autograds_thread_too():
    unipool.install(sites=True, limit="256MiB")
    import torch

    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data = torch.zeros(MiB // 4)
    layer.cuda(), (line := here())
    assert (holder_of(MiB).framework, holder_of(MiB).line) == ("torch", line)

    loss = layer.weight[0]
    before = unipool.holders()
    with unipool.tag("backward"):
        loss.backward(), (line := here())
    (grown,) = unipool.holders() - before
    assert (grown.tag, grown.file, grown.line, grown.size) == ("backward", __file__, line, MiB)

    with pytest.raises(RuntimeError, match="does not require grad"):
        torch.empty(1, device="cuda").backward()

    cache = []
    with unipool.on_shortage(lambda *_: cache.clear()):
        # A storage is made with the GIL held, and a tensor without.
        for make in (torch.UntypedStorage, functools.partial(torch.empty, dtype=torch.uint8)) * 2:
            cache.append(make(160 * MiB, device="cuda")), (line := here())
    assert len(cache) == 1
    with pytest.raises(torch.OutOfMemoryError, match=f"160.00 MiB by torch at .*py:{line} in"):
        torch.empty(GiB, device="cuda")


@on_each("")
def test_cupy_gives_lines(release):
    cupy = import_cupy()
    unipool.install(sites=True, limit="256MiB")
    assert not frameworks.problems
    with unipool.tag("é" * 200):
        cache, line = [cupy.empty(160 * MiB, "uint8")], here()
    with pytest.raises(MemoryError, match=f'by cupy for "é{{127}}" at .*py:{line} in'):
        cupy.empty(160 * MiB, "uint8")
    with unipool.on_shortage(lambda *_: cache.clear()):
        assert cupy.empty(160 * MiB, "uint8").size


@on_each("jax-*", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
def test_jax_gives_lines(release):
    unipool.install(sites=True, limit="64MiB")
    import jax
    import numpy
    from jax._src import hardware_utils

    hardware_utils.has_visible_nvidia_gpu = lambda: True  # it looks in /dev
    host = numpy.zeros(40 * MiB, "uint8")
    with unipool.tag("state"):
        cache, line = [jax.device_put(host, jax.devices("gpu")[0]).block_until_ready()], here()
    name = sys._getframe().f_code.co_name
    assert holder_of(40 * MiB) == unipool.Holder("jax", "state", __file__, line, name, 40 * MiB, 1)

    other = take(20 * MiB)()
    with unipool.on_shortage(lambda *_: _core.free(other, 0)):
        assert jax.device_put(host[: 20 * MiB], jax.devices("gpu")[0]).block_until_ready().size
    assert unipool.stats().frameworks["c"] == 0

    # JAX frees nothing while it asks, so its own array comes too late, and nothing hangs.
    unipool.install(wait="50ms")
    with unipool.on_shortage(lambda *_: cache.clear()), pytest.raises(Exception, match="EXHAUSTED"):
        jax.device_put(host, jax.devices("gpu")[0])


@isolated
def test_a_tagged_generator_that_is_closed_lets_go_of_its_arrays():
    arrays = weakref.WeakSet()

    @unipool.tag("loader")
    def batches():
        arrays.add(_array := threading.Event())
        yield

    @unipool.tag("loader")
    async def tokens():
        arrays.add(_array := threading.Event())
        yield

    async def stop_early():
        await anext(stream := tokens())
        await stream.aclose()

    gc.disable()
    next(batches())
    assert not arrays
    asyncio.run(stop_early())
    assert not arrays
