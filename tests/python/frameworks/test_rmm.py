"""The real RMM on the fake driver. The CUDA runtime in it does not start there, so no test
makes a real view of the pool."""

import contextlib
import importlib
import sys
import warnings

import pytest
from cupy_on_fake_driver import new_stream
from helpers import MiB, use_device
from native_rule import Gate
from versions import on_each

import unipool
from unipool import _core
from unipool.intercept import routing
from unipool.interop import borrows

SUPPORTED = ("rmm-cu12-25.[4-9].*", "rmm-cu12-25.1?.*", "rmm-cu12-26.*")

# What cudf.pandas and cuml.accel do, neither of which loads without a GPU.
ACCELERATOR = """
import rmm
def install(managed=True):
    if managed and isinstance(rmm.mr.get_per_device_resource(0), rmm.mr.CudaMemoryResource):
        rmm.mr.set_per_device_resource(0, rmm.mr.ManagedMemoryResource())
"""


@on_each(*SUPPORTED)
def test_the_first_allocation_succeeds_and_puts_a_view_in_place(release):
    unipool.install()
    import rmm

    view, pools = rmm.mr.CudaMemoryResource(), []
    rmm.mr.CudaAsyncViewMemoryResource = lambda pool: pools.append(int(pool)) or view
    first = rmm.mr.get_per_device_resource(0)
    address = first.allocate(MiB)
    assert pools == [_core.pool_of(address)] == [unipool.pool_handle()]
    assert rmm.mr.get_per_device_resource(0) is view
    first.deallocate(address, MiB)
    assert unipool.stats().frameworks["rmm"] == 0


@on_each(*SUPPORTED)
def test_the_runtime_inside_rmm_takes_the_routed_calls(release):
    unipool.install()
    import rmm

    assert not routing.taken("rmm")
    with contextlib.suppress(MemoryError):  # it looks the driver's calls up, and then gives up
        rmm.mr.CudaMemoryResource().allocate(MiB)
    assert routing.confirm("rmm")


@on_each(SUPPORTED[-1])
def test_a_view_that_cannot_be_made_fails_no_allocation(release):
    unipool.install()
    import rmm

    rmm.mr.CudaAsyncViewMemoryResource = None
    with pytest.warns(unipool.SharingWarning, match="rmm is not in the shared pool"):
        assert rmm.mr.get_per_device_resource(0).allocate(MiB)
    assert type(rmm.mr.get_per_device_resource(0)) is rmm.mr.CudaMemoryResource


@on_each(SUPPORTED[-1])
def test_the_first_block_waits_for_another_frameworks_stream(release):
    unipool.install()
    import rmm

    use_device()
    rmm.mr.CudaAsyncViewMemoryResource = lambda _: rmm.mr.CudaMemoryResource()
    resource, side = rmm.mr.get_per_device_resource(0), new_stream()
    borrows.stream_made(side, _core.owner("torch"), True)
    address = resource.allocate(MiB)
    with Gate(side):
        resource.deallocate(address, MiB)
        assert resource.allocate(MiB) != address


@on_each("rmm-cu12-25.2.*")
def test_a_release_with_no_views_stays_out(release):
    unipool.install()
    with pytest.warns(unipool.SharingWarning, match=r"upgrade it to 25\.04"):
        import rmm
    assert type(rmm.mr.get_per_device_resource(0)) is rmm.mr.CudaMemoryResource


@pytest.mark.parametrize("name", ["cudf.pandas", "cuml.accel.core"])
@on_each(SUPPORTED[-1])
def test_an_accelerator_gets_its_managed_memory_and_the_user_is_told(release, name, tmp_path):
    source = tmp_path / f"{name.replace('.', '/')}.py"
    source.parent.mkdir(parents=True)
    source.write_text(ACCELERATOR)
    sys.path.append(str(tmp_path))
    unipool.install()
    with warnings.catch_warnings():
        warnings.simplefilter("error", unipool.SharingWarning)
        accelerator = importlib.import_module(name)
        accelerator.install(managed=False)
    resources = accelerator.rmm.mr
    assert type(resources.get_per_device_resource(0)) is resources.CallbackMemoryResource
    with pytest.warns(unipool.SharingWarning, match=f"{name[:9]}.* has chosen its own"):
        accelerator.install()
    assert type(resources.get_per_device_resource(0)) is resources.ManagedMemoryResource
