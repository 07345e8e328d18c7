"""What a launch hands NVIDIA's driver, against a stand-in; and on a GPU, what the kernel then receives."""

import threading
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from harness.cuda_driver import TensorMap, fake_driver
from narrowgemm_triton import triton_internals
from narrowgemm_triton.launcher import Descriptor, Launch, Pointer

pytestmark = pytest.mark.hopper
needs_nvidia = pytest.mark.skipif(not torch.cuda.is_available() or torch.version.hip, reason="no NVIDIA GPU")


class Source(NamedTuple):
    data: object
    stride: object
    unused: object = None


@triton.jit
def scale(out, source, factor, large, negate, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    value = tl.load(source.data + index * source.stride) * factor + large // (1 << 30)
    tl.store(out + index, tl.where(negate, -value, value))


@gluon.jit
def read_shape(tiles, out):
    gl.store(out, tiles.shape[0])


def scaling(stride=3, factor=0.5, large=5 << 32, **options):
    source = Source(Pointer("x", torch.float32, 16), stride)
    return Launch(scale, (1,), (Pointer("out", torch.float32), source, factor, large, True, 16), options)


def describing(box_rows=None, cluster=1, rows=64):
    layout = gl.NVMMASharedLayout(128, 16, 2)
    tiles = Descriptor(TensorDescriptor, Pointer("x", torch.bfloat16), (999, 64), (72, 1), (rows, 64), layout, box_rows)
    return Launch(read_shape, (5, 2), (tiles, Pointer("out", torch.int32)), {"launch_pdl": True}, cluster)


TENSORS = {"x": torch.zeros(256), "out": torch.zeros(16)}
ADDRESSES = {"x": 1 << 40, "out": 1 << 41}
CALLS = []  # they own the parameters that the tests read


@pytest.fixture
def driver():
    with fake_driver() as driver:
        yield driver


def run(launch, stream=0, tensors=TENSORS):
    launch.load(0, tensors)
    CALLS.append(launch.at(0, stream, ADDRESSES))
    CALLS[-1]()


def test_each_parameter_gets_its_value(driver):
    run(scaling(num_warps=2), stream=1 << 42)
    (launched,) = driver.launches
    assert launched.values("QQifq?QQ") == [1 << 41, (1 << 40) + 16, 3, 0.5, 5 << 32, True, 0, 0]
    assert launched[:6] == ((1, 1, 1), 64, 0, 1 << 42, 1, False)


def test_a_callable_keeps_its_addresses_and_outlives_its_launch(driver):
    launch = scaling()
    launch.load(0, TENSORS)
    calls = [launch.at(0, 0, {"x": 64, "out": out}) for out in (1024, 2048)]
    del launch
    run(scaling(stride=7))
    for call in calls:
        call()
    assert [launched.values("QQi") for launched in driver.launches[1:]] == [[1024, 80, 3], [2048, 80, 3]]


def test_launches_share_a_kernel_only_if_triton_would(driver):
    for launch in (scaling(3), scaling(5, factor=2.0)):
        run(launch)
    assert driver.modules == 1
    others = [scaling(1), scaling(32), scaling(large=5), scaling(num_warps=1)]
    for launch in others:
        run(launch)
    run(scaling(), tensors=TENSORS | {"out": torch.zeros(17)[1:]})
    assert driver.modules == 2 + len(others)
    assert driver.launches[2].values("QQf")[2] == 0.5, "a stride of 1 is a constant, and no parameter"


def test_boxes_and_clusters_reach_the_driver(driver):
    run(describing())
    run(describing(box_rows=24, cluster=3))
    assert driver.maps == [TensorMap(1 << 40, (999, 64), (144,), (rows, 64)) for rows in (64, 24)]
    plain, clustered = driver.launches
    assert (plain.grid, plain.cluster, clustered.grid, clustered.cluster) == ((5, 2, 1), 1, (15, 2, 1), 3)
    assert clustered.dependent
    assert clustered.values("QiiqqQ") == [1 << 40, 999, 64, 72, 1, 1 << 41]
    assert clustered.table[0] % 64 == 0
    assert driver.modules == 1


def test_a_descriptor_may_start_before_its_tensor(driver):
    tiles, out = describing(box_rows=24).arguments
    earlier = replace(tiles, pointer=Pointer("x", torch.bfloat16, -288))
    run(Launch(read_shape, (1,), (earlier, out)), tensors=TENSORS | {"x": torch.zeros(4, 72).bfloat16()[:, :64]})
    assert driver.maps[0].address == (1 << 40) - 288


def test_a_box_is_refused_where_a_block_takes_several_transfers(driver):
    with pytest.raises(ValueError, match="several transfers"):
        run(describing(box_rows=24, rows=512))


def test_a_failed_launch_raises(driver):
    driver.status = 701
    with pytest.raises(RuntimeError, match="cuLaunchKernelEx failed with CUDA error 701"):
        run(scaling())


def test_parameters_that_the_kernel_does_not_take_are_refused(driver, monkeypatch):
    monkeypatch.setattr(triton_internals, "_SCRATCH_POINTERS", 1)
    with pytest.raises(RuntimeError, match=r"compiled scale for parameters of \[8, 8, 4, 4, 8, 1, 8, 8\] bytes"):
        run(scaling())


@pytest.mark.parametrize("special", [{"box_rows": 24}, {"cluster": 2}], ids=str)
def test_a_newer_triton_launches_only_through_its_own_launcher(special, driver, monkeypatch):
    describing().compile("sm90")
    monkeypatch.setattr(triton, "__version__", "3.10.0")
    describing().load(0, TENSORS)
    with pytest.raises(RuntimeError, match=r"tested up to Triton 3\.9, and 3\.10\.0 is installed"):
        describing(**special).load(0, TENSORS)
    assert not driver.modules


def test_fusion_does_not_follow_tritons_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert scaling(num_warps=8).compile("sm90").metadata.enable_fp_fusion
    assert not scaling(enable_fp_fusion=False).compile("sm90").metadata.enable_fp_fusion


STEP = tl.constexpr(3)


def test_a_kernels_key_on_disk_does_not_depend_on_what_was_compiled_before():
    def key(callee_first):
        @triton.jit
        def callee(x):
            return x + STEP

        @triton.jit
        def caller(out):
            tl.store(out, callee(1))

        if callee_first:
            hash(callee)
        hash(Launch(caller, (1,), (Pointer("out", torch.int32),)).code_key)
        return caller.cache_key

    assert key(callee_first=False) == key(callee_first=True)


def on_gpu():
    return {"x": torch.arange(256.0, device="cuda"), "out": torch.zeros(16, device="cuda")}


def expected(tensors):
    return -(tensors["x"][4::3][:16] * 0.5 + 20)


@pytest.mark.gpu
@needs_nvidia
@pytest.mark.parametrize("version", [triton.__version__, "3.10.0"])
def test_a_gpu_gets_the_same_values_either_way(version, monkeypatch):
    monkeypatch.setattr("narrowgemm_triton.launcher._loaded", {})
    monkeypatch.setattr(triton, "__version__", version)
    launch, first, second = scaling(), on_gpu(), on_gpu()
    launch(first)
    launch.at(torch.cuda.current_device(), 0, {name: tensor.data_ptr() for name, tensor in second.items()})()
    assert torch.equal(first["out"], expected(first))
    assert torch.equal(second["out"], expected(second))


@pytest.mark.gpu
@needs_nvidia
def test_a_thread_that_has_not_used_the_gpu_can_launch():
    launch, tensors = scaling(), on_gpu()
    launch.load(torch.cuda.current_device(), tensors)
    call = launch.at(torch.cuda.current_device(), 0, {name: tensor.data_ptr() for name, tensor in tensors.items()})
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    assert torch.equal(tensors["out"], expected(tensors))
