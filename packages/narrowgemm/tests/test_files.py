"""Our own files: `save`, `load`, `load_model` and `narrowgemm convert`."""

import json
import os
import pickle
import signal
import stat
import weakref
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import narrowgemm as ng
from narrowgemm._checkpoints import convert, converters, native, shards
from narrowgemm._cli import main
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm_formats import FORMATS

VERSION_1 = Path(__file__).parent / "checkpoints" / "version1.safetensors"
INDEX = "model.safetensors.index.json"
PLAN = {
    "head": None,
    "blocks.0": {"activations": "fp8_tensor", "weights": "fp8_row", "input_scale": 0.03},
    "blocks.1": [None, "int4_group128"],
    "*": ["mxfp8", "mxfp4"],
}
TOKENS = torch.arange(7)


def network(seed=0):
    torch.manual_seed(seed)
    blocks = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    return nn.Sequential(OrderedDict(embed=nn.Embedding(10, 64), blocks=blocks, head=nn.Linear(64, 10, False)))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def sharded(tmp_path):
    """A float checkpoint in three shards, with layers' weights and biases apart."""
    folder, state, places = tmp_path / "source", network().state_dict(), {}
    folder.mkdir()
    for number in range(3):
        name, part = f"model-0000{number + 1}-of-00003.safetensors", dict(list(state.items())[number::3])
        save_file(part, folder / name)
        places |= dict.fromkeys(part, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text('{"hidden_size": 64}')
    (folder / "optimizer.pt").touch()
    return folder


def test_a_round_trip_keeps_every_value_and_stores_plain_layouts(file):
    x = torch.randn(2, 48, 160)
    tensors = {name: ng.quantize(x, name) for name in (*FORMATS, "int4:e5m2:2x16")}
    matrix = ng.quantize(x[0], "mxfp4")
    with ng.use("sm90"):
        tensors["prepared"] = ng.prepare(matrix, activations="fp8_row")
    tensors |= {"shuffled": in_layout(matrix, "aiter_gfx950"), "empty": ng.quantize(x[0, :0], "fp8_row")}
    floats = {"x": x, "tied": x, "strided": x[0].T, "mxfp4_scale": torch.tensor(3), "parameter": nn.Parameter(x[1])}
    ng.save(tensors | floats, file)
    loaded, stored = ng.load(str(file)), load_file(file)
    assert loaded.keys() == (tensors | floats).keys()
    for name, q in tensors.items():
        assert (loaded[name].format, loaded[name].layout) == (q.format, "plain")
        assert torch.equal(ng.dequantize(loaded[name]), ng.dequantize(q))
    assert all(torch.equal(loaded[name], value) for name, value in floats.items())
    assert torch.equal(stored["prepared:data"], matrix.data)


def test_every_part_is_kept_and_only_a_file_with_new_ones_has_version_2(file):
    x, versions = torch.randn(3, 8, 64), {}
    tensors = {
        "usual": ng.quantize(x, "mxfp4"),
        "zero_point": ng.quantize(x + 1, "int4:float32:1x32:zero_point"),
        "global_scale": ng.quantize(x, "nvfp4"),
        "transformed": ng.quantize(x, "fp8_row", multiplier=torch.rand(64) + 0.5, hadamard=32),
    }
    for name, q in tensors.items():
        ng.save({"w": q, "x:multiplier": x}, file)
        loaded = ng.load(file)
        assert (loaded["w"].format, loaded["w"].hadamard, list(loaded["w"].parts)) == (q.format, q.hadamard, [*q.parts])
        assert all(loaded["w"].parts[key].tolist() == part.tolist() for key, part in q.parts.items())
        assert torch.equal(loaded["x:multiplier"], x)
        with safe_open(file, "pt") as opened:
            versions[name] = opened.metadata()["narrowgemm.format_version"]
    assert versions == {"usual": "1", "zero_point": "2", "global_scale": "2", "transformed": "2"}
    with pytest.raises(ValueError, match="'w:multiplier' is reserved"):
        ng.save({"w": tensors["transformed"], "w:multiplier": x}, file)


def test_saving_over_a_link_leaves_what_it_points_to(file, tmp_path):
    save_file({"shared": torch.ones(1)}, tmp_path / "blob")
    file.symlink_to("blob")
    ng.save({"mine": torch.ones(1)}, file)
    assert (list(ng.load(file)), list(load_file(tmp_path / "blob"))) == (["mine"], ["shared"])


def test_each_file_is_opened_once(sharded, monkeypatch):
    opened = []
    monkeypatch.setattr(shards, "safe_open", lambda file, kind: opened.append(file.name) or safe_open(file, kind))
    assert len(ng.load(sharded)) == 10
    assert opened == [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


@pytest.mark.parametrize("overtaken", ["before", "after"])
def test_a_load_that_a_save_overtakes_gives_one_version_whole(file, monkeypatch, overtaken):
    ng.save({"a": torch.zeros(9), "b": torch.zeros(9)}, file)
    pending = [{"a": torch.ones(5), "b": torch.ones(5)}]

    def racing(path, kind):
        opened = safe_open(path, kind) if overtaken == "after" else None
        if pending:
            ng.save(pending.pop(), file)
        return opened or safe_open(path, kind)

    monkeypatch.setattr(shards, "safe_open", racing)
    assert {name: x.tolist() for name, x in ng.load(file).items()} == {"a": [1] * 5, "b": [1] * 5}


def test_a_version_1_file_still_opens(file):
    loaded = ng.load(VERSION_1)
    quantized = {name: q for name, q in loaded.items() if isinstance(q, ng.QTensor)}
    assert len(quantized) == 13
    for name, q in quantized.items():
        assert q.format == name.replace("-", ":")
        assert torch.equal(ng.dequantize(q), loaded[f"{name}.values"])
    ng.save({name.removeprefix("model."): value for name, value in loaded.items() if "model." in name}, file)
    model = ng.load_model(nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 4, bias=False)), file)
    assert torch.equal(model(loaded["x"]), loaded["y"])


def test_a_failed_save_leaves_the_old_file_and_no_other(file, monkeypatch):
    ng.save({"x": torch.ones(3)}, file)

    def interrupted(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(native, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ng.save({"x": torch.zeros(3)}, file)
    assert list(file.parent.iterdir()) == [file]
    assert ng.load(file)["x"].tolist() == [1, 1, 1]


def test_a_file_gets_the_usual_permissions_and_loaded_tensors_outlive_it(file, tmp_path):
    ng.save({"x": torch.ones(3000)}, file)
    (tmp_path / "usual").touch()
    assert stat.S_IMODE(file.stat().st_mode) == stat.S_IMODE((tmp_path / "usual").stat().st_mode)
    loaded = ng.load(file)
    file.write_bytes(bytes(file.stat().st_size))
    assert loaded["x"].sum() == 3000


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (network(), "state_dict"),
        ({"x": [1.0]}, "is a list"),
        ({"x:scale": torch.ones(1)}, "reserved"),
        ({"x": torch.ones(1, device="meta")}, "meta device"),
    ],
)
def test_what_cannot_be_saved_is_named(file, tensors, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ng.save(tensors, file)
    assert not list(file.parent.iterdir())


@pytest.mark.parametrize(
    ("metadata", "dropped", "cause"),
    [
        ({"narrowgemm.format_version": "3"}, None, "format version 3.*upgrade"),
        ({"narrowgemm.quantized": "["}, None, "damaged"),
        ({"narrowgemm.quantized": "{}"}, None, "no format for 'w:"),
        ({"narrowgemm.quantized": '{"w": {"format": "fp8_row"}}'}, None, "'w' contradicts its metadata"),
        ({}, "w:scale", "'w:scale' is missing"),
    ],
)
def test_a_damaged_or_newer_file_names_its_cause(file, metadata, dropped, cause):
    ng.save({"w": ng.quantize(torch.randn(4, 64), "mxfp4")}, file)
    with safe_open(file, "pt") as opened:
        kept = {name: opened.get_tensor(name).clone() for name in opened.keys() if name != dropped}  # noqa: SIM118
        metadata = opened.metadata() | metadata
    save_file(kept, file, metadata)
    with pytest.raises(ValueError, match=cause):
        ng.load(file)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_is_named(file, length):
    file.write_bytes(VERSION_1.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"weights\.safetensors' is truncated"):
        ng.load(file)


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "sprung",)

    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises((ValueError, FileNotFoundError), match="pickle"):
            ng.load(path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("indexed", [True, False])
def test_shards_are_joined_and_a_missing_one_is_named(sharded, indexed):
    if not indexed:
        (sharded / INDEX).unlink()
    assert torch.equal(ng.load_model(network(1), sharded)(TOKENS), network()(TOKENS))
    (sharded / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00003\.safetensors' is missing"):
        ng.load(sharded)


@pytest.mark.parametrize("place", ["../weights.safetensors", "a/../../weights.safetensors", "..\\weights", "{file}"])
def test_an_index_cannot_point_outside_its_folder(sharded, file, place):
    save_file({"x": torch.ones(1)}, file)
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"x": place.format(file=file)}}))
    with pytest.raises(ValueError, match="outside its folder"):
        ng.load(sharded)


def test_an_index_beside_a_single_file_is_one_checkpoint_unless_its_shards_are_there_too(sharded):
    state = network(2).state_dict()
    save_file(state, sharded / "model.safetensors")
    with pytest.raises(ValueError, match="several checkpoints"):
        ng.load(sharded)
    (sharded / "model-00001-of-00003.safetensors").unlink()
    assert torch.equal(ng.load(sharded)["head.weight"], state["head.weight"])
    (sharded / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(state, "model.safetensors")}))
    assert torch.equal(ng.load(sharded)["head.weight"], state["head.weight"])


def test_an_index_must_agree_with_its_shards(sharded):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"x": "model-00001-of-00003.safetensors"}}))
    with pytest.raises(ValueError, match=r"puts 'x' in .* which does not hold it"):
        ng.load(sharded)


def test_a_saved_model_loads_into_a_float_one_and_into_a_quantized_one(file):
    model = ng.quantize_model(network(), PLAN)
    for write in (ng.save, save_file):
        write(model.state_dict(), file)
        with torch.device("meta"):
            empty = network(1)
        for other in (network(1), empty, ng.quantize_model(network(1), {"blocks.*": (None, "int8_row")})):
            assert torch.equal(ng.load_model(other, file)(TOKENS), model(TOKENS))


def test_tied_weights_stay_tied(file):
    with torch.device("meta"):
        empty = network()
    empty.head.weight = empty.embed.weight
    ng.save({name: value for name, value in network().state_dict().items() if name != "head.weight"}, file)
    ng.load_model(empty, file)
    assert empty.head.weight is empty.embed.weight
    assert torch.equal(empty.head.weight, network().embed.weight)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_tie_gives_way_to_different_stored_values(file, device):
    with torch.device(device):
        tied = network(1)
    tied.head.weight = tied.embed.weight
    ng.save(network().state_dict(), file)
    assert torch.equal(ng.load_model(tied, file)(TOKENS), network()(TOKENS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head.weight": None}, "'head.weight' is in the model but not in the checkpoint"),
        ({"extra": torch.ones(1)}, "'extra' is in the checkpoint but not in the model"),
        ({"head.weight": torch.ones(10, 63)}, r"\[10, 63\] in the checkpoint"),
        ({"head.weight": torch.ones(10, 64).to(torch.float8_e4m3fn)}, "how it is scaled"),
        ({"embed.weight": ng.quantize(torch.ones(10, 64), "mxfp4")}, "Embedding there"),
        ({"blocks.0.input_scale": None}, "'blocks.0': its input_scale is missing"),
        ({"blocks.2.bias": None}, "only the model gives it a bias"),
        ({"blocks.2.weight_scale": None}, "weight_scale is missing"),
        ({"blocks.2.narrowgemm_scheme": None}, "narrowgemm_scheme is missing"),
        ({"blocks.2.weight_scale": torch.full((64, 2), 255, dtype=torch.uint8)}, "'blocks.2': its scale holds a NaN"),
        ({"blocks.1.weight_scale": torch.full((64, 1), torch.inf)}, "'blocks.1': its scale holds a NaN"),
        ({"blocks.2.narrowgemm_scheme": torch.tensor(list(b'{"zero_points": 1}'), dtype=torch.uint8)}, "newer"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(file, change, cause):
    state, model = ng.quantize_model(network(), PLAN).state_dict() | change, network(1)
    ng.save({name: value for name, value in state.items() if value is not None}, file)
    with pytest.raises(ValueError, match=cause):
        ng.load_model(model, file)
    assert torch.equal(model(TOKENS), network(1)(TOKENS))


def run_convert(source, destination, plan=PLAN):
    path = destination.parent / "plan.json"
    path.write_bytes(plan if isinstance(plan, bytes) else json.dumps(plan).encode())
    return main(["convert", str(source), str(destination), "--plan", str(path), "--device", "cpu"])


def test_convert_equals_quantize_model(sharded, tmp_path, file, capsys):
    expected = ng.quantize_model(network(), PLAN)(TOKENS)
    save_file(network().state_dict(), file)
    for source, destination in ((sharded, tmp_path / "out"), (file, tmp_path / "one.safetensors")):
        assert run_convert(source, destination) == 0
        printed = capsys.readouterr()
        assert "10/10" in printed.err
        assert "Quantized 4 layers" in printed.out
        assert torch.equal(ng.load_model(network(1), destination)(TOKENS), expected)
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "narrowgemm.safetensors"]
    other = ng.quantize_model(network(1), PLAN)
    other.load_state_dict(ng.load(tmp_path / "out"))
    assert torch.equal(other(TOKENS), expected)


def test_convert_holds_one_shard_at_a_time(sharded, tmp_path, monkeypatch):
    written = []

    def save(tensors, path):
        assert all(earlier() is None for earlier in written)
        written.extend(weakref.ref(q) for q in tensors.values() if isinstance(q, ng.QTensor))
        ng.save(tensors, path)

    monkeypatch.setattr(converters, "save", save)
    monkeypatch.setattr(convert, "SHARD_BYTES", 3000)
    assert run_convert(sharded, tmp_path / "out") == 0
    assert len(written) == 4
    assert len(list((tmp_path / "out").glob("narrowgemm-0000?-of-00006.safetensors"))) == 6
    assert torch.equal(ng.load_model(network(1), tmp_path / "out")(TOKENS), ng.quantize_model(network(), PLAN)(TOKENS))


def test_convert_keeps_the_other_files_and_the_destinations_permissions(sharded, tmp_path, capsys):
    kept = ["source.spm", "bpe.codes", "tokenizer.model.v3", "templates/chat.jinja"]
    for name in (*kept, "original/consolidated.pth", "original/params.json", ".git/config", ".env"):
        (sharded / name).parent.mkdir(exist_ok=True)
        (sharded / name).write_text(name)
    out = tmp_path / "out"
    out.mkdir(0o700)
    assert run_convert(sharded, out) == 0
    assert "linked folders: optimizer.pt, original\n" in capsys.readouterr().out
    found = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert found == {*kept, "config.json", "narrowgemm.safetensors"}
    assert [(out / name).read_text() for name in kept] == kept
    assert stat.S_IMODE(out.stat().st_mode) == 0o700


def while_converting(monkeypatch, action):
    pending, quantize = [action], converters.quantize_weight
    monkeypatch.setattr(
        converters, "quantize_weight", lambda *given: (pending and pending.pop()(), quantize(*given))[1]
    )


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_convert_leaves_nothing_after_sigterm(sharded, tmp_path, monkeypatch, name):
    usual = signal.getsignal(signal.SIGTERM)
    while_converting(monkeypatch, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run_convert(sharded, tmp_path / name)
    assert (sorted(os.listdir(tmp_path)), signal.getsignal(signal.SIGTERM)) == (["plan.json", "source"], usual)


def test_convert_removes_what_a_killed_run_left_but_not_a_live_runs_work(sharded, tmp_path, monkeypatch):
    (tmp_path / ".narrowgemm-killed.partial/result").mkdir(parents=True)
    while_converting(monkeypatch, lambda: run_convert(sharded, tmp_path / "second"))
    assert run_convert(sharded, tmp_path / "first") == 0
    assert sorted(os.listdir(tmp_path)) == ["first", "plan.json", "second", "source"]
    assert ng.load(tmp_path / "first").keys() == ng.load(tmp_path / "second").keys()


@pytest.mark.parametrize(
    ("name", "theirs", "was_there"),
    [
        ("out.safetensors", "out.safetensors", False),
        ("out", "out", False),
        ("out", "out/x", False),
        ("out", "out/x", True),
    ],
)
def test_convert_never_overwrites_what_appeared_meanwhile(
    sharded, tmp_path, monkeypatch, capsys, name, theirs, was_there
):
    def appear():
        (tmp_path / theirs).parent.mkdir(exist_ok=True)
        (tmp_path / theirs).write_text("theirs")

    if was_there:
        (tmp_path / name).mkdir()
    while_converting(monkeypatch, appear)
    assert run_convert(sharded, tmp_path / name) == 2
    assert "already exists" in capsys.readouterr().err
    left = [path for path in tmp_path.rglob("*") if sharded not in path.parents]
    assert set(left) == {sharded, tmp_path / "plan.json", tmp_path / name, tmp_path / theirs}
    assert (tmp_path / theirs).read_text() == "theirs"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows_is_read(sharded, tmp_path, encoding):
    assert (
        run_convert(sharded, tmp_path / "out", json.dumps(PLAN, indent=1).replace("\n", "\r\n").encode(encoding)) == 0
    )
    assert ng.load(tmp_path / "out")["blocks.1.weight"].format == "int4_group128"


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"block.*": ["fp8_row", "mxfp4"]}, "matches no linear layer"),
        ({"embed": ["fp8_row", "mxfp4"]}, "an embedding"),
        ({"head.weight": ["fp8_row", "mxfp4"]}, "without the last part"),
        ({"*": "mxfp4"}, "pair"),
        ({"*": None}, "quantizes no layer"),
        (json.dumps(PLAN, sort_keys=True).encode(), "'head' has no effect"),
        (b'{"*": {"activations": "fp8_tensor", "weights": "mxfp4", "input_scale": NaN}}', "input_scale is nan"),
        (b'// mine\n{"*": null}', "at '// mine"),
        ({"*": {"activations": "fp8_tensor", "weights": "mxfp4", "input_scale": "calibrated"}}, "quantize_model"),
        (b'{"*": null, "*": [null, "mxfp4"]}', "given twice"),
        (b"{'*': None}", "not valid JSON"),
    ],
)
def test_convert_refuses_a_bad_plan_and_writes_nothing(sharded, tmp_path, capsys, plan, cause):
    assert run_convert(sharded, tmp_path / "out", plan) == 2
    assert cause in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["plan.json", "source"]


def test_convert_overwrites_nothing_and_leaves_nothing_half_done(sharded, tmp_path, file, capsys):
    assert run_convert(sharded, sharded) == 2
    assert "already exists" in capsys.readouterr().err
    assert run_convert(VERSION_1, tmp_path / "out") == 2
    assert "already quantized" in capsys.readouterr().err
    save_file(network().state_dict() | {"blocks.3.weight": torch.full((64, 64), torch.inf)}, file)
    assert run_convert(file, tmp_path / "out") == 2
    assert "'blocks.3': its weight holds a NaN or an infinity" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["plan.json", "source", file.name]
