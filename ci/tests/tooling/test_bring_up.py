"""The one command for a new machine."""

from pathlib import Path

from bring_up import Stage, bring_up, write_cases

from narrowgemm._bench.cases import Case, Overrides, gather


def test_every_tuned_mode_meets_every_shape(tmp_path):
    (shapes := tmp_path / "shapes.csv").write_text("m,n,k,experts,top_k\n16,64,256,,\n4,128,256,8,2\n")
    write_cases("gfx950", [shapes], tmp_path / "cases.csv")
    cases = gather([tmp_path / "cases.csv"], Overrides())
    assert {Case("mxfp8", "mxfp4", 16, 64, 256), Case("mxfp4", "", 16, 0, 256)} <= set(cases)


def test_a_failed_stage_stops_no_other_and_none_runs_twice(tmp_path):
    (tmp_path / "good.json").write_text(f'"{Path.home()}/model"')
    stages = [
        Stage("Bad", ["json.tool", "absent.json"]),
        Stage("Good", ["json.tool", tmp_path / "good.json"], "good.json"),
    ]
    assert bring_up("gfx950", stages, tmp_path) == ["Bad"]
    report = (tmp_path / "report.md").read_text()
    assert ("## Bad: FAILED" in report, "## Good: passed" in report, report.count('"~/model"')) == (True, True, 2)
    (tmp_path / "good.json").unlink()
    assert (bring_up("gfx950", stages, tmp_path), (tmp_path / "report.md").read_text()) == (["Bad"], report)
