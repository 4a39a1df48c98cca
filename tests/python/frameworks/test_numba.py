"""The real Numba on the fake driver, with numba-cuda and without."""

import site

import pytest
from helpers import GiB, MiB
from versions import on_each

import unipool
from unipool import _core, frameworks


@on_each("numba-*")
def test_device_arrays_come_from_the_pool(release):
    site.addsitedir(release)  # numba-cuda takes the place of numba.cuda through a .pth file
    unipool.install()
    from numba import cuda
    from numba.cuda.cudadrv import driver

    assert ("numba_cuda" in driver.__file__) == release.name.startswith("numba-cuda")
    array, address = frameworks.adapter("numba").fill(MiB)
    assert _core.pool_of(address) == unipool.pool_handle()
    view = array[256:]
    del array
    assert view.__cuda_array_interface__["data"][0] == address + 256
    assert unipool.stats().frameworks["numba"] == MiB
    del view
    assert unipool.stats().frameworks["numba"] == 0
    assert cuda.current_context().get_memory_info().total == 2 * GiB
    with pytest.raises(driver.CudaAPIError, match="out of memory") as caught:
        cuda.device_array(4 * GiB, "uint8")
    assert int(caught.value.code) == 2
    assert not frameworks.problems


@on_each("numba-cuda-*")
def test_the_newest_numba_alone_is_in_the_pool(release):
    unipool.install()
    from numba.cuda.cudadrv import driver

    assert "numba_cuda" not in driver.__file__
    _array, address = frameworks.adapter("numba").fill(MiB)
    assert _core.pool_of(address) == unipool.pool_handle()
    assert not frameworks.problems


@on_each("numba-0.*", NUMBA_ENABLE_CUDASIM="1")
@pytest.mark.filterwarnings("error::unipool.SharingWarning")
def test_the_simulator_is_left_alone(release):
    unipool.install()
    from numba import cuda

    assert cuda.device_array(4).shape == (4,)
