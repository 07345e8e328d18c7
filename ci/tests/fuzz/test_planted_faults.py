"""The fuzzer's short profile, on a copy of a package with one fault in its source."""

import os
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import pytest


class Plant(NamedTuple):
    kernel: str
    file: str
    right: str
    wrong: str
    symptom: str


PLANTS = {
    "dropped mask": Plant(
        "gluon.gfx950.quantize_mx",
        "narrowgemm_gluon/amd/gfx950/quantize.py",
        "buffer_load(origin, offsets, inside)",
        "buffer_load(origin, offsets)",
        "out-of-bounds",
    ),
    "unsized descriptor": Plant(
        "flydsl.gfx950.a8w4",
        "narrowgemm_flydsl/device/memory.py",
        "return (high == 0).select(least(low, _NOWHERE), _NOWHERE)",
        "return fx.Uint32(_NOWHERE)",
        "out-of-bounds",
    ),
    "swapped scale strides": Plant(
        "triton.gemm",
        "narrowgemm_triton/gemm/operands.py",
        "addresses(part, ",
        "addresses(Strided(part.base, (part.strides[0], part.strides[2], part.strides[1])), ",
        "out-of-bounds|MismatchError",
    ),
    "truncation in place of rounding": Plant(
        "triton.quantize_rows",
        "narrowgemm_triton/device/elements.py",
        """    if TYPE == "e4m3fn":\n        codes = values.to(tl.float8e4nv)""",
        """    KEPT: tl.constexpr = -(1 << (21 if TYPE == "e5m2" else 20))
    if TYPE == "int8" or TYPE == "int4":
        values = values.to(tl.int32).to(tl.float32)
    elif TYPE == "e4m3fn" or TYPE == "e5m2":
        values = (values.to(tl.int32, bitcast=True) & KEPT).to(tl.float32, bitcast=True)
    if TYPE == "e4m3fn":\n        codes = values.to(tl.float8e4nv)""",
        "MismatchError",
    ),
    "missing wait": Plant(
        "gluon.gfx950.a8w8",
        "narrowgemm_gluon/amd/gfx950/mainloops.py",
        "        async_copy.wait_group(AHEAD - 1)\n",
        "",
        "Fault",
    ),
    "zeroed last row": Plant(
        "gluon.gfx950.mxfp4",
        "narrowgemm_gluon/amd/epilogue.py",
        "buffer_store(gl.convert_layout(values, LAYOUT), origin",
        "buffer_store(gl.where(m == rows - 1, 0, gl.convert_layout(values, LAYOUT)).to(values.dtype), origin",
        "MismatchError",
    ),
}


def python(*arguments, first=()):
    paths = [*first, Path(__file__).parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def planted(plant, folder):
    package = Path(plant.file).parts[0]
    shutil.copytree(files(package), folder / package)
    source = (folder / plant.file).read_text()
    assert source.count(plant.right) == 1
    (folder / plant.file).write_text(source.replace(plant.right, plant.wrong))
    return [folder]


def fuzzed(plant, first, seconds):
    flags = ["--arch", "gfx950", "--kernels", plant.kernel, "--shrink-seconds", str(seconds)]
    return python("-m", "fuzz", *flags, first=first)


@pytest.mark.emulated
@pytest.mark.parametrize("name", PLANTS)
def test_it_is_caught(name, tmp_path):
    done = fuzzed(PLANTS[name], planted(PLANTS[name], tmp_path), 0)
    assert (done.returncode, " FAILED" in done.stdout) == (1, True), done.stderr
    assert any(symptom in done.stderr for symptom in PLANTS[name].symptom.split("|")), done.stderr


@pytest.mark.emulated
def test_a_failure_prints_lines_that_fail_with_the_fault_and_pass_without(tmp_path):
    plant = PLANTS["dropped mask"]
    faulty = planted(plant, tmp_path)
    errors = fuzzed(plant, faulty, 2).stderr
    lines = errors[errors.index("from fuzz import") :]
    assert plant.symptom in python("-c", lines, first=faulty).stderr
    assert python("-c", lines).returncode == 0
