"""Real libraries, routed on the fake driver, where they copy arrays and run no kernel."""

import csv
import importlib.util
import json
import os
import shutil
from ctypes import CDLL

import pytest
from helpers import (
    FAKE_DRIVER,
    FAKE_DRIVER_LIBRARY,
    MiB,
    build_library,
    command,
    driver_threshold,
    output,
    program,
    python,
    use_device,
)
from versions import on_each

import unipool
from unipool import _core, _options, frameworks
from unipool.intercept import routing

OUR_THRESHOLD = 2048 * MiB  # the whole device


def with_jax(**variables):
    return on_each(
        "jax-*", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", FAKE_CUDA_HOST_FUNCTIONS_TELL="1", **variables
    )


def with_tensorflow(**variables):
    def mark(test):
        absent = not importlib.util.find_spec("tensorflow")
        test = pytest.mark.skipif(absent, reason="TensorFlow is not installed")(test)
        return pytest.mark.isolated(**FAKE_DRIVER, **variables)(test)

    return mark


def jax_gpu():
    import jax
    from jax._src import hardware_utils

    hardware_utils.has_visible_nvidia_gpu = lambda: True  # it looks in /dev
    return jax.devices("gpu")[0]


def jax_array(size):
    import jax
    import numpy

    return jax.device_put(numpy.full(size, 7, "uint8"), jax_gpu()).block_until_ready()


def tensor(size, device="GPU:0"):
    import numpy
    import tensorflow

    with tensorflow.device(device):
        return tensorflow.identity(numpy.full(size // 4, 7, "float32"))


def held_by(name, device=0):
    return unipool.stats(device).frameworks[name]


@with_jax(XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_jax_gets_the_cache_its_name_and_rows_in_the_trace(release, tmp_path):
    import numpy

    unipool.install(trace=tmp_path / "trace.csv")
    array = jax_array(4 * MiB)
    assert numpy.asarray(array)[-1] == 7
    assert _core.pool_of(array.unsafe_buffer_pointer()) == unipool.pool_handle()
    assert driver_threshold(unipool.pool_handle()) == OUR_THRESHOLD
    assert unipool.stats().frameworks == {"jax": 4 * MiB, "other": 0}
    assert unipool.stats().reserved_peak < 100 * MiB
    own = jax_gpu().memory_stats()
    assert (own["bytes_in_use"], own["bytes_limit"]) == (4 * MiB, 0.75 * 2048 * MiB)
    assert "XLA_PYTHON_CLIENT_ALLOCATOR" not in os.environ
    for _ in range(5):
        jax_array(MiB)
    assert unipool.stats().hits
    unipool.install(trace=False)
    rows = csv.reader((tmp_path / "trace.csv").read_text().splitlines())
    assert sum("allocate" in row and "jax" in row for row in rows) == 6


@with_jax(
    UNIPOOL_LIMIT="128MiB",
    UNIPOOL_POOL="exportable",
    # On that allocator, the fraction is no cap.
    XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async",
    XLA_PYTHON_CLIENT_MEM_FRACTION="0.01",
)
def test_jax_in_another_pool_keeps_to_the_limit_and_then_spills(release, capfd):
    unipool.install()
    held = jax_array(80 * MiB)
    assert _core.pool_of(held.unsafe_buffer_pointer()) == unipool.pool_handle()
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        jax_array(80 * MiB)
    assert "UNIPOOL_LIMIT is 128" in capfd.readouterr().err
    assert jax_gpu().memory_stats()["bytes_limit"] == 128 * MiB
    assert jax_array(MiB).size == MiB
    unipool.install(spill="1GiB")
    spilled = jax_array(80 * MiB)
    assert unipool.stats().spilled >= spilled.size


@with_jax(XLA_PYTHON_CLIENT_MEM_FRACTION="0.03125")
def test_jaxs_memory_fraction_holds(release):
    unipool.install()
    _held = jax_array(40 * MiB)
    assert jax_gpu().memory_stats()["bytes_limit"] == 64 * MiB
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        jax_array(40 * MiB)
    assert _core.allocate(100 * MiB, 0, 0)


@with_jax(TF_FORCE_UNIFIED_MEMORY="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_jax_that_asks_for_unified_memory_is_left_alone(release):
    unipool.install()
    with pytest.warns(unipool.SharingWarning, match="jax is not.*unified memory"):
        jax_gpu()
    assert driver_threshold() == 0


@with_jax(XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_jax_that_has_already_started_is_reported(release):
    jax_gpu()
    with pytest.warns(unipool.SharingWarning, match=r"jax is not.*unipool.install\(\) first"):
        unipool.install()


@with_jax(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async")
def test_jax_that_started_first_on_the_drivers_pool_shares_that(release):
    _held = jax_array(4 * MiB)
    unipool.install()
    assert driver_threshold() == OUR_THRESHOLD
    assert (held_by("jax"), unipool.stats().allocated) == (4 * MiB, 0)


@with_jax(UNIPOOL_ROUTE="off")
def test_jax_shares_the_default_pool_when_routing_is_off(release):
    unipool.install()
    _core.allocate(MiB, 0, 0)
    held = jax_array(4 * MiB)
    assert _core.pool_of(held.unsafe_buffer_pointer()) == unipool.pool_handle()
    assert (held_by("jax"), unipool.stats().allocated) == (4 * MiB, MiB)
    assert driver_threshold() == OUR_THRESHOLD


@with_tensorflow(UNIPOOL_POOL="private")
def test_tensorflow_is_routed_into_any_pool_also_by_a_server_after_sessions_without_gpus():
    unipool.install()
    import tensorflow as tf

    without_gpus = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    tf.compat.v1.Session(config=without_gpus)
    server = tf.distribute.Server.create_local_server(without_gpus)
    tf.compat.v1.Session(server.target)
    assert not frameworks.problems
    _with_gpus = tf.distribute.Server.create_local_server()
    held = tensor(4 * MiB)
    assert held.numpy()[-1] == 7
    assert _core.pool_of(frameworks.adapter("tensorflow").address(held)) == unipool.pool_handle()
    assert held_by("tensorflow") == unipool.stats().allocated == pytest.approx(4 * MiB, rel=0.01)
    assert _core.owner_stats(0, _core.owner("tensorflow")).limit == 0
    assert "TF_GPU_ALLOCATOR" not in os.environ
    assert not frameworks.problems


@with_tensorflow(FAKE_CUDA_DEVICES="2")
def test_virtual_devices_count_under_their_device_and_keep_their_limits():
    unipool.install()
    import tensorflow as tf

    for gpu, limits in zip(tf.config.list_physical_devices("GPU"), [[32, 32], [16]], strict=True):
        parts = [tf.config.LogicalDeviceConfiguration(memory_limit=limit) for limit in limits]
        tf.config.set_logical_device_configuration(gpu, parts)
    _held = [tensor(size * MiB, f"GPU:{index}") for index, size in enumerate([20, 30, 8])]
    assert held_by("tensorflow", 0) == pytest.approx(50 * MiB, rel=0.01)
    assert held_by("tensorflow", 1) == pytest.approx(8 * MiB, rel=0.01)
    assert driver_threshold(unipool.pool_handle()) == OUR_THRESHOLD
    with pytest.raises(tf.errors.OpError):
        tensor(10 * MiB, "GPU:2")
    assert unipool.stats(1).failures


@with_tensorflow(FAKE_CUDA_DEVICES="2", UNIPOOL_ROUTE="off", UNIPOOL_RESERVE="64MiB")
def test_an_unrouted_session_starts_only_the_gpu_that_it_lists():
    unipool.install()
    import tensorflow as tf

    tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(gpu_options={"visible_device_list": "1"}))
    assert list(filter(_core.library.unipool_adapter_idle_bytes, range(2))) == [1]


@with_jax(FAKE_CUDA_DEVICES="2", UNIPOOL_LIMIT="128MiB")
def test_a_jax_rank_is_measured_and_checked_on_its_own_gpu(release, monkeypatch):
    import jax

    from unipool.cli import doctor

    jax.config.update("jax_cuda_visible_devices", "1")  # as jax.distributed.initialize does
    describe = _core.describe_device
    monkeypatch.setattr(_core, "describe_device", lambda d: describe(d) if d else ("", 1 << 40, 1))
    unipool.install()
    held = jax_array(MiB)
    assert jax_gpu().memory_stats()["bytes_limit"] == 128 * MiB
    assert (unipool.stats().device, unipool.stats().allocated) == (1, MiB)
    address = held.unsafe_buffer_pointer()
    monkeypatch.setattr(frameworks.adapter("jax"), "fill", lambda _: (held, address))  # no kernels
    assert doctor.probe("jax")["ok"]


@with_tensorflow(TF_GPU_ALLOCATOR="unipool")
def test_a_session_that_asks_for_unified_memory_is_left_alone_by_the_plugin_too():
    import tensorflow as tf

    unipool.install()

    config = tf.compat.v1.ConfigProto()
    config.gpu_options.experimental.use_unified_memory = True
    config.gpu_options.allow_growth = True
    with pytest.warns(unipool.SharingWarning, match="tensorflow is not.*unified memory"):
        tf.compat.v1.Session(config=config)
    assert not routing.taken("tensorflow") and driver_threshold() == 0


@with_tensorflow(FAKE_CUDA_POOLS="0")
def test_tensorflow_is_steered_neither_into_its_abort_nor_off_the_users_choice():
    unipool.install()
    import tensorflow

    with pytest.warns(unipool.SharingWarning, match="GPU 0 has no memory pools"):
        tensorflow.config.list_logical_devices()
    frameworks.problems.clear()
    os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc"
    with pytest.warns(unipool.SharingWarning, match="TF_GPU_ALLOCATOR=cuda_malloc is set"):
        tensorflow.compat.v1.Session()
    assert os.environ["TF_GPU_ALLOCATOR"] == "cuda_malloc"


@with_tensorflow(TF_GPU_ALLOCATOR="unipool")
def test_the_variable_alone_routes_tensorflow_and_its_limit_holds():
    import tensorflow as tf

    calls = CDLL("libcuda.so.1").fake_cuda_calls
    assert calls(b"cuInit") == 0
    (gpu,) = tf.config.list_physical_devices("GPU")
    tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(32)])
    held = tensor(20 * MiB)
    assert held.numpy()[-1] == 7
    assert held_by("tensorflow") == unipool.stats().allocated == pytest.approx(20 * MiB, rel=0.01)
    assert tf.config.experimental.get_memory_info("GPU:0")["current"] == held_by("tensorflow")
    with pytest.raises(tf.errors.OpError):
        tensor(20 * MiB)
    assert output(program("import os; print(os.environ['TF_GPU_ALLOCATOR'])")) == "unipool\n"


PLUGIN_HOST = """
import ctypes, sys
tensorflow = ctypes.CDLL("{folder}/libtensorflow_framework.so.2")
ctypes.CDLL("{plugin}")
tensorflow.allocator.restype = ctypes.c_char_p
print(tensorflow.allocator(), "libunipool.so" in open("/proc/self/maps").read())
"""


@pytest.mark.parametrize(
    ("variables", "printed", "warning"),
    [
        ({}, "b'cuda_malloc_async' True", ""),
        ({"TF_GPU_ALLOCATOR": " Unipool "}, "b'cuda_malloc_async' True", ""),
        ({"TF_GPU_ALLOCATOR": "cuda_malloc"}, "b'cuda_malloc' False", ""),
        ({"FAKE_CUDA_POOLS": "0"}, "None True", "GPU 0 has no memory pools"),
        ({"TF_FORCE_UNIFIED_MEMORY": "true"}, "None True", "unified memory"),
        ({"UNIPOOL_LIMIT": "4X"}, "None True", "UNIPOOL_LIMIT"),
        ({"UNIPOOL_ROUTE": "no"}, "None True", "UNIPOOL_ROUTE is off"),
        ({"ALONE": "1"}, "b'unipool' False", "libunipool.so: cannot open"),
    ],
)
def test_the_plugin_selects_the_allocator_only_where_that_works(
    tmp_path, variables, printed, warning
):
    source = """#include <dlfcn.h>
        #include <stdlib.h>
        char *allocator(void) { return getenv("TF_GPU_ALLOCATOR"); }
        void *stub(void *driver) { return dlsym(driver, "cuMemFreeAsync"); }"""
    build_library(tmp_path / "libtensorflow_framework.so.2", source, "-ldl")
    plugin = f"{_core.PACKAGE}/libunipool_tensorflow.so"
    if "ALONE" in variables:
        plugin = shutil.copy(plugin, tmp_path)
    host = PLUGIN_HOST.format(folder=tmp_path, plugin=plugin)
    result = python("-S", "-c", host, **FAKE_DRIVER, **{"TF_GPU_ALLOCATOR": "unipool"} | variables)
    assert output(result).strip() == printed
    assert warning in result.stderr and bool(warning) == bool(result.stderr)


@pytest.fixture
def solver(tmp_path):
    """A library that links the driver, in a folder with a space in its name."""
    (tmp_path / "my libs").mkdir()
    source = """int cuMemAllocAsync(void *, unsigned long, void *);
        int work(void) { void *ptr; return cuMemAllocAsync(&ptr, 1 << 20, 0); }"""
    return build_library(tmp_path / "my libs/libsolver.so.1", source, FAKE_DRIVER_LIBRARY)


@pytest.mark.isolated(**FAKE_DRIVER)
def test_further_libraries_are_named_as_people_type_them(solver, monkeypatch):
    (solver.parent / "solver").mkdir()  # which Python would import, though it is no package
    monkeypatch.syspath_prepend(solver.parent)
    for typed in ("auto", "ON", True, "jax, RMM", "None", "0", False):
        unipool.install(route=typed)
        assert routing.named(_options.get("route")) == []
    with pytest.raises(ValueError, match=r"UNIPOOL_ROUTE.*cannot route solver"):
        unipool.install(route="solver", limit="1GiB")
    assert _options.get("limit") == "off"
    for typed in ([solver], f"auto, {solver}", f"'{solver}',", "solver;libsolver.so.1 libsolver"):
        unipool.install(route=typed)
        assert set(map(routing.owner_of, routing.named(_options.get("route")))) == {"solver"}
    use_device()
    assert CDLL(solver).work() == 0
    assert unipool.stats().frameworks == {"solver": MiB + 512, "other": 0}


@pytest.mark.isolated(**FAKE_DRIVER)
def test_a_named_package_is_routed_when_it_is_imported(solver, monkeypatch):
    package = solver.parent.rename(solver.parent.with_name("physics"))
    (package / "__init__.py").write_text(
        "import ctypes; work = ctypes.CDLL(__path__[0] + '/libsolver.so.1').work"
    )
    monkeypatch.syspath_prepend(package.parent)
    unipool.install(route="physics")
    use_device()
    assert importlib.import_module("physics").work() == 0
    assert held_by("physics") == MiB + 512


def test_doctor_says_which_libraries_are_routed_and_why_not(solver):
    variables = {"UNIPOOL_ROUTE": f"{solver}, libm.so.6", **FAKE_DRIVER}
    excluded = "torch cupy jax tensorflow numba rmm"
    report = json.loads(output(command("doctor", "--json", UNIPOOL_EXCLUDE=excluded, **variables)))
    found = {library["name"]: library["why_not"] for library in report["libraries"]}
    assert found["solver"] is None and "no import that can be routed" in found["m"]
    assert found["cudart"] == "UNIPOOL_EXCLUDE names torch"


@on_each("numba-cuda-*", "rmm-cu12-26.*")
def test_cuda_bindings_is_routed(release):
    unipool.install()
    from cuda.bindings import driver as cuda

    use_device()
    (_, pooled), (_, plain) = cuda.cuMemAllocAsync(MiB, 0), cuda.cuMemAlloc(MiB)
    assert _core.pool_of(int(pooled)) == unipool.pool_handle() and not _core.pool_of(int(plain))
    assert held_by("cuda.bindings") == 2 * MiB + 512
    assert cuda.cuMemFreeAsync(pooled, 0) == cuda.cuMemFree(plain) == (0,)
    assert held_by("cuda.bindings") == 0
