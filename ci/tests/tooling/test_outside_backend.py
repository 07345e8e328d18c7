"""A back end with a name of its own works in the fuzzer, `bench`, the gates and the support table."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import support_report

from fuzz import campaign, report
from gates import static
from gates.subjects import subjects
from narrowgemm import _reference_backend as reference
from narrowgemm._cli import main
from narrowgemm._dispatch import registry
from narrowgemm._ops.library import forget_calls
from narrowgemm.backend import Backend, Plan

pytestmark = pytest.mark.emulated


class Acme(reference.ReferenceGemm):
    name, backend, rank = "acme.gemm", "acme", 200
    features = frozenset({"bias"})
    wrong = False

    def rejects(self, problem):
        taken = (problem.target.name, problem.a.format, problem.w.format) == ("gfx950", "fp8_row", "fp8_row")
        return None if taken else "it takes fp8_row on gfx950"

    def plan(self, problem, config):
        spoil = [lambda tensors: tensors["out"][..., -1].fill_(1e4)] * self.wrong
        return Plan((*super().plan(problem, config).launches, *spoil))


@pytest.fixture
def acme(monkeypatch):
    kernel = Acme()
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_backends", lambda: (reference.BACKEND, Backend((kernel,))))
        registry.kernels.cache_clear()
        yield kernel
    registry.kernels.cache_clear()
    forget_calls()


@pytest.mark.parametrize(
    ("wrong", "verdict", "proof"), [(False, "passed", "emulated"), (True, "1 FAILED", "no result")]
)
def test_the_fuzzer_and_the_support_table(acme, wrong, verdict, proof, tmp_path, monkeypatch):
    acme.wrong = wrong
    entries = campaign.run(campaign.Options(arch="gfx950", kernels=["acme.*"], shrink_seconds=0, output=tmp_path))
    assert verdict in report.table("gfx950", entries)
    monkeypatch.setattr(support_report, "FOLDER", tmp_path)
    [row] = [line for line in support_report.report().splitlines() if "`acme.gemm`" in line]
    assert [cell.strip() for cell in row.split("|")[1:-1]] == ["gfx950", "`acme.gemm`", proof, "no"]


def test_bench_forces_it_by_name(acme, capsys):
    assert (
        main(["bench", "-a", "fp8_row", "-w", "fp8_row", "-m3", "-n8", "-k32", "--target=gfx950", "--backend=acme"])
        == 0
    )
    assert "acme.gemm" in capsys.readouterr().out


def test_the_timed_gate_takes_it_and_the_static_gate_leaves_it(acme):
    assert ({subject.kernel for subject in subjects("gfx950")}, static.compiled_subjects("gfx950")) == ({acme}, [])


def test_the_manuals_example_installs_and_serves(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "kernels.md").read_text(encoding="utf-8")
    module, project, check = re.findall(r"^```(?:python|toml)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    ((group, points),) = tomllib.loads(project)["project"]["entry-points"].items()
    (tmp_path / "acme_gemm.py").write_text(module)
    (record := tmp_path / "acme_gemm-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: acme-gemm\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[{group}]\nacme = {points['acme']}\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    printed = subprocess.check_output([sys.executable, "-c", check], env=environment, text=True)
    assert printed.strip() == "it does not implement bias"
