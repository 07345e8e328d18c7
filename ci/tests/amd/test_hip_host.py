"""What lies between a call and an AMD GPU: its target, the compilers, and their real host code over a mock HIP."""

import ctypes
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import flydsl
import pytest
import torch
import triton

import narrowgemm as ng
from counts import count
from harness import gemm_problem, random_operand
from narrowgemm._cli import main
from narrowgemm._dispatch import program, settings
from narrowgemm._ops.library import forget_calls
from narrowgemm.backend import Remediable, Target, kernels
from narrowgemm.backend.targets import device_target
from narrowgemm_flydsl import flydsl_internals
from narrowgemm_flydsl.records import BACKEND
from narrowgemm_flydsl.toolchain import flydsl_rejects
from narrowgemm_triton.toolchain import portable_rejects, triton_rejects


@pytest.fixture
def fresh_toolchains():
    def forget():
        flydsl_rejects.cache_clear()
        triton_rejects.cache_clear()
        program.warned.clear()
        forget_calls()

    forget()
    yield
    forget()


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("architecture", "names"),
    [
        pytest.param("gfx950", ["flydsl.gfx950.a8w4", "gluon.gfx950.a8w8"], marks=pytest.mark.older_amd),
        pytest.param("gfx1250", ["flydsl.gfx1250.a8w8", "gluon.gfx1250.a8w8"]),
        pytest.param("gfx950", ["triton.gemm"], marks=pytest.mark.exhaustive),
    ],
)
def test_first_launch_relaunch_streams_other_devices_and_failures(architecture, names, tmp_path):
    script = Path(__file__).with_name("mock_hip") / "calls.py"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script, architecture, tmp_path, *names]
    assert (
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.split() == names
    )


@pytest.mark.parametrize(
    ("name", "revision", "expected"),
    [
        ("gfx950", 0, Target("gfx950", 128, True)),
        ("gfx1250", 1, Target("gfx1250", 128, True)),
        ("gfx1250", 0, Target("gfx1250", 128, True, first_stepping=True)),
        ("gfx1250-strict", 0, Target("gfx1250", 128, True, first_stepping=True, strict=True)),
    ],
)
def test_the_first_stepping_is_known_under_either_name(monkeypatch, name, revision, expected):
    def attribute(value, number, device):
        value._obj.value = revision

    properties = SimpleNamespace(gcnArchName=f"{name}:xnack-", multi_processor_count=128)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: SimpleNamespace(hipDeviceGetAttribute=attribute))
    found = device_target.__wrapped__(torch.device("cuda", 0))
    assert (found, str(found), found.unsupported) == (expected, name, None)


@pytest.mark.parametrize(
    ("format", "m"),
    [
        ("mxfp4", 4096),
        *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in (("mxfp4", 8), ("fp8_row", 4096))),
    ],
)
def test_the_general_kernel_has_no_instruction_that_the_first_stepping_lacks(format, m):
    """Under the name gfx1250 the compiler does not know the stepping. The tuned kernels have tests of their own."""
    problem = gemm_problem("gfx1250", format, format, m, 4096, 512)
    problem = replace(problem, target=problem.target._replace(first_stepping=True))
    kernel = next(kernel for kernel in kernels() if kernel.name == "triton.gemm")
    [launch] = kernel.plan(problem, kernel.configs(problem)[0]).launches
    assert count(launch.compile("gfx1250").asm["amdgcn"]).matrix_opcodes == {"v_wmma_scale_f32_16x16x128_f8f6f4"}


@pytest.mark.parametrize("name", ["gfx942", "gfx90a", "gfx1201", "sm80"])
def test_an_unsupported_gpu_gets_one_sentence(monkeypatch, fresh_toolchains, name):
    q = random_operand("fp8_row", (4, 128))
    monkeypatch.setattr(settings.Settings, "target_for", lambda self, device: Target(name, 304, True))
    for call in (lambda: ng.gemm(q, q), lambda: ng.quantize(torch.ones(4, 128), "mxfp4")):
        with pytest.raises(ValueError, match=f"^narrowgemm has no kernels for this GPU, {name}; it runs on [^\\n.]*$"):
            call()


def test_flydsl_declines_a_real_gpu_where_it_cannot_link(monkeypatch, fresh_toolchains, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    real, linker = Target("gfx950", 256, present=True), tmp_path / "llvm/bin/ld.lld"
    assert flydsl_rejects(Target.named("gfx950")) is None
    assert isinstance(flydsl_rejects(real), Remediable)
    assert f"{linker} is not installed; set ROCM_PATH" in flydsl_rejects(real)
    linker.parent.mkdir(parents=True)
    linker.touch(0o755)
    monkeypatch.setattr(flydsl_internals, "hip_runtime", lambda: ctypes.CDLL(tmp_path / "libamdhip64.so.7"))
    assert "cannot load HIP" in flydsl_rejects.__wrapped__(real)
    monkeypatch.setattr(flydsl_internals, "hip_runtime", lambda: None)
    assert flydsl_rejects.__wrapped__(real) is None


def test_each_compiler_is_asked_only_for_a_target_that_it_knows(monkeypatch, fresh_toolchains):
    monkeypatch.setattr(flydsl, "__version__", "0.4.1+rocm")
    monkeypatch.setattr(triton, "__version__", "3.8.0")
    for rejects, wanted in ((flydsl_rejects, "flydsl 0.5.0"), (portable_rejects, "Triton 3.9.0")):
        assert rejects(Target.named("gfx1250")) is None
        assert rejects(Target.named("gfx1250-strict")).startswith(f"it needs {wanted}")


def test_a_version_that_keeps_a_tuned_kernel_out_warns_once_with_its_remedy(monkeypatch, fresh_toolchains):
    kernel = BACKEND.kernels[0]
    monkeypatch.setattr(flydsl, "__version__", "0.3.1")
    monkeypatch.setattr(triton, "__version__", "3.7.1")
    with ng.use("gfx950"):
        steps = []
        for m in (3, 4):
            problem = gemm_problem("gfx950", kernel.pair.a, kernel.pair.w, m, 64, 256)
            steps.append(program.Program(settings.current_settings(), torch.device("cpu")).add(problem, {}, {}))
        with warnings.catch_warnings(record=True, action="always") as caught:
            for step in steps:
                program.warn_if_needlessly_slow(step, settings.current_settings())
    [message] = [str(warning.message) for warning in caught]
    assert message.startswith(f"the slower triton.gemm runs in place of {kernel.name}")
    assert "0.3.1 is installed; run pip install flydsl==0.5.0" in message


def test_info_names_the_compilers_that_are_imported(monkeypatch, fresh_toolchains, capsys):
    monkeypatch.setattr(flydsl, "__version__", "0.3.1")
    main(["info"])
    text = capsys.readouterr().out
    assert f"triton {triton.__version__}, from {Path(triton.__file__).parents[1]}\n" in text
    assert "\nflydsl 0.3.1, from " in text
    assert "flydsl: unavailable: it needs flydsl 0.4.1 or 0.5.0, and 0.3.1 is installed" in text
