"""Where a kernel test can run: on the GPU in this machine, or in the emulator."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch

from narrowgemm.backend.targets import device_target


def cuda_target():
    return device_target(torch.device("cuda", 0)).name if torch.cuda.is_available() else None


class Machine(NamedTuple):
    target: str
    device: str

    @contextmanager
    def running(self):
        if self.device == "cuda":
            yield
        else:
            from narrowgemm_emulator import emulate

            with emulate(self.target):
                yield


def on(*targets):
    """Parameters for the `machine` fixture: each target's GPU if it is here, else its emulator if it has one."""
    parameters = []
    for target in targets:
        if target == cuda_target() or target == "sm90":
            absent = pytest.mark.skipif(target != cuda_target(), reason=f"needs an {target} GPU")
            marks = [pytest.mark.gpu, absent, *([pytest.mark.sm90] if target == "sm90" else [])]
            parameters.append(pytest.param(Machine(target, "cuda"), id=target, marks=marks))
        else:
            parameters.append(pytest.param(Machine(target, "cpu"), id=f"emulated-{target}", marks=pytest.mark.emulated))
    return pytest.mark.parametrize("machine", parameters, indirect=True)


MACHINES = on("sm90", "gfx950", "gfx1250")
