import pytest
import torch
from safetensors.torch import save_file

from narrowgemm._cli import layers, main


@pytest.fixture
def model(tmp_path):
    tensors = {f"layers.{i}.proj.weight": torch.randn(48, 96).bfloat16() for i in range(2)}
    tensors |= {
        "head.weight": torch.randn(7, 64),
        "embed_tokens.weight": torch.randn(9, 8),
        "norm.weight": torch.ones(8),
    }
    save_file(tensors | {"odd.weight": torch.randn(4, 33)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("as_folder", [False, True])
def test_it_reports_each_shape_and_says_that_the_reference_ran(model, capsys, as_folder):
    source = model.parent if as_folder else model
    assert main(["layers", str(source), "--device", "cpu", "--tokens", "1; 19", "--weights", "MXFP4"]) == 0
    output = capsys.readouterr().out
    rows = [line.split() for line in output.splitlines() if "reference.gemm" in line]
    assert [row[:8] for row in rows[::2]] == [
        ["7", "x", "64", "1", "0.00", "MB", "(73%)", "1"],
        ["48", "x", "96", "2", "0.01", "MB", "(73%)", "1"],
    ]
    assert [row[0] for row in rows[1::2]] == ["19", "19"]
    assert all(words in output for words in ("the numpy reference ran", "an embedding", "odd K", "3 linear layers"))


def test_a_wrong_element_fails_the_run_and_names_the_layer(model, capsys, monkeypatch):
    def off_by_one(a, w, right=layers.gemm):
        y = right(a, w)
        y[-1, -1] += 1
        return y

    monkeypatch.setattr(layers, "gemm", off_by_one)
    assert main(["layers", str(model), "--device", "cpu"]) == 1
    assert "layer 'head.weight': 1 of 7 elements" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:30]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: torch.save({}, path), "not a safetensors file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "not a safetensors file"),
        (lambda path: save_file({"w": torch.zeros(4, 4, dtype=torch.int8)}, path), "no unquantized linear weights"),
    ],
)
def test_a_bad_file_gives_one_line_and_a_nonzero_exit(model, capsys, spoil, message):
    spoil(model)
    assert main(["layers", str(model)]) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
    assert model.name in output.err
