"""A machine with three AMD GPUs, as torch, Triton and FlyDSL see it. Their real host code runs over hip.c.

Its patches cannot be undone, so it is for a process of its own, and comes before narrowgemm is imported.
"""

import ctypes
import os
import subprocess
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton

from narrowgemm_emulator import run_assembly
from narrowgemm_emulator._assembly import read_kernel

LAUNCH_FAILURE = 719
_OnLaunch = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)
_LINKED_BUT_UNUSED = """
    DeviceSynchronize EventCreateWithFlags EventDestroy EventRecord EventSynchronize Free GetDevice HostGetDevicePointer
    HostRegister HostUnregister Malloc Memcpy MemcpyAsync Memset MemsetD16Async MemsetD32Async SetDevice StreamCreate
    ModuleOccupancyMaxActiveBlocksPerMultiprocessor StreamDestroy StreamSynchronize StreamWaitEvent
"""
# FlyDSL runs ROCm's linker, and Triton's wheel has one inside it.
_LINKER = """#!{python}
import sys
from triton._C.libtriton import amd
amd.link_hsaco(next(name for name in sys.argv if name.endswith(".o")), sys.argv[sys.argv.index("-o") + 1])
"""


class Launched(NamedTuple):
    device: int
    stream: int


def _build(folder):
    library, headers = folder / "libamdhip64.so.7", Path(triton.__file__).parent / "backends/amd/include"
    (folder / "versions").write_text("hip_4.2 { global: *; };")
    linking = f"-Wl,-soname,{library.name},--version-script,{folder / 'versions'}"
    linking += "".join(f",--defsym=hip{name}=unsupported" for name in _LINKED_BUT_UNUSED.split())
    source = Path(__file__).with_name("hip.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{headers}", source, linking, "-ldl", "-o", library], check=True)
    (folder / "libamdhip64.so").symlink_to(library)
    linker = folder / "llvm/bin/ld.lld"
    linker.parent.mkdir(parents=True)
    linker.write_text(_LINKER.format(python=sys.executable))
    linker.chmod(0o755)
    os.environ.update(ROCM_PATH=str(folder), TRITON_LIBHIP_PATH=str(folder / "libamdhip64.so"))
    return library


class MockGpus:
    """A launch runs in the emulator, as the assembly in `kernels` that has its name."""

    def __init__(self, architecture, folder):
        self.target, self.kernels, self.launched = architecture.partition("-")[0], [], []
        self._launch_error, self.streams, self._storages = 0, [0x7F0012345670, 0x7F0012346670, 0], {}
        library = _build(folder)
        self._hip = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        name = f"{architecture}:sramecc+:xnack-"
        (ctypes.c_char * 64).in_dll(self._hip, "architecture").value = name.encode()
        self._callback = _OnLaunch(self._launch)
        ctypes.c_void_p.in_dll(self._hip, "on_launch").value = ctypes.cast(self._callback, ctypes.c_void_p).value
        self.current_device, self.asic_revision, self.load_error, self.loads = (
            ctypes.c_int.in_dll(self._hip, name) for name in ("current_device", "asic_revision", "load_error", "loads")
        )
        self._properties, self._library = SimpleNamespace(gcnArchName=name, multi_processor_count=256), str(library)
        torch._C._cuda_getDevice = torch.cuda.current_device = lambda: self.current_device.value
        torch._C._cuda_getCurrentRawStream = self.streams.__getitem__
        torch._C._dynamo.guards._empty_strided_cuda = lambda shape, strides, dtype: torch.empty(shape, dtype=dtype)
        from triton.backends.amd.driver import HIPDriver

        triton.runtime.driver.set_active(HIPDriver())

    @contextmanager
    def _current(self, device):
        before, self.current_device.value = self.current_device.value, getattr(device, "index", device)
        try:
            yield
        finally:
            self.current_device.value = before

    @contextmanager
    def tensors_on(self, index):
        """Inside the block every CPU tensor claims to be on that GPU."""
        base = torch._C.TensorBase

        def data_ptr(tensor):
            if not tensor.is_meta:
                self._storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return base.data_ptr(tensor)

        def device(tensor):
            return base.device.__get__(tensor) if tensor.is_meta else torch.device("cuda", index)

        claims = {"device": property(device), "is_cuda": property(lambda tensor: not tensor.is_meta)}
        with (
            patch.multiple(torch.Tensor, data_ptr=data_ptr, get_device=lambda tensor: index, **claims),
            patch.multiple(torch.cuda, device=self._current, get_device_properties=lambda device: self._properties),
            patch.object(torch.version, "hip", "7.2"),
            patch.object(torch._C, "__file__", self._library),  # through which HIP is found
        ):
            yield

    @contextmanager
    def failing(self, step):
        """Every "load" or "launch" fails inside the block."""
        self.load_error.value, self._launch_error = (LAUNCH_FAILURE * (step == name) for name in ("load", "launch"))
        yield
        self.load_error.value = self._launch_error = 0
        self._hip.hipGetLastError()

    def _argument(self, packed):
        address = int.from_bytes(packed, "little") if len(packed) == 8 else 0
        for start, storage in self._storages.items():
            if start <= address < start + storage.nbytes():
                return torch.empty(0, dtype=torch.uint8).set_(storage)[address - start :].numpy()
        return packed

    def _launch(self, name, sizes, stream, parameters):
        if self._launch_error:
            return self._launch_error
        try:
            name = name.decode()
            assembly = next(text for text in self.kernels if f".amdhsa_kernel {name}\n" in text)
            slots = enumerate(read_kernel(assembly, name).parameters)
            arguments = {f"p{i}": self._argument(ctypes.string_at(parameters[i], slot.size)) for i, slot in slots}
            run_assembly(
                self.target, assembly, arguments, grid=sizes[:3], block=sizes[3:6], lds_bytes=sizes[6], name=name
            )
        except Exception:  # ctypes would swallow it
            traceback.print_exc()
            return LAUNCH_FAILURE
        self.launched.append(Launched(self.current_device.value, stream))
        return 0
