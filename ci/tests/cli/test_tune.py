"""`narrowgemm tune` on a stand-in GPU, whose configs have known times and faults, and in the emulator."""

import json
import os

import pytest
import torch

import narrowgemm as ng
from narrowgemm._bench import store
from narrowgemm._dispatch.tables import read_table

TUNE = "tune -a fp8_row -w mxfp4 -n 32 -k 64"


def stored(table):
    rows, complaints = read_table(table)
    assert complaints == []
    return {row.m: row.config for row in rows}


def dispatched(m, **options):
    a, w = ng.quantize(torch.ones(m, 64), "fp8_row"), ng.quantize(torch.ones(32, 64), "mxfp4")
    with ng.backend.journal() as ran:
        ng.gemm(a, w, **options)
    return ran[0].config


def test_dispatch_takes_the_winner_at_and_just_below_its_m(gpu, command, table):
    assert dispatched(64) == "guess"
    status, out, _ = command(f"{TUNE} -m 64")
    assert (status, "1 faster" in out) == (0, True)
    assert [dispatched(m) for m in (1, 48, 49, 64, 65)] == ["guess", "guess", "fast", "fast", "guess"]
    assert dispatched(64, fast_accum=True) == dispatched(64, batch_invariant=True) == "guess"
    assert table.read_text().splitlines()[1] == (
        "1,sm90,12,stand_in.gemm,fp8_row,mxfp4,plain,,1,32,64,49,64,fast,8.00,10.00"
    )


def test_batch_invariant_tuning_searches_only_its_own_configs(gpu, command):
    gpu.costs |= {"slow": 9.0}
    command(f"{TUNE} -m 64 --batch-invariant")
    assert (dispatched(64, batch_invariant=True), dispatched(64)) == ("slow", "guess")


@pytest.mark.parametrize("format", ["mxfp4", "fp8_row", "int8_tensor", "fp8_block128"])
def test_quantizers_are_tuned_and_checked(gpu, command, format):
    gpu.costs |= {"wrong": 1.0}
    gpu.faults["wrong"] = lambda work, tensors: (work(tensors), tensors["data"].view(torch.uint8)[-1, -1].add_(1))
    status, _, errors = command(f"tune --quantize -a {format} -m 400 -k 32")
    assert (status, "with wrong: 1 of" in errors) == (1, True)
    with ng.backend.journal() as ran:
        ng.quantize(torch.ones(4, 100, 32, dtype=torch.bfloat16).view(400, 32), format)
    assert ran[0].config == "fast"


@pytest.mark.parametrize(("fast", "noise"), [(9.9, 0.0), (10.0, 0.04)])
def test_a_gain_within_noise_leaves_the_guess(gpu, command, table, fast, noise):
    gpu.costs["fast"], gpu.noise = fast, noise
    command(f"{TUNE} -m 16 17 18 19 20 21 22 23")
    assert {(row.config, row.m - row.least_m) for row in read_table(table)[0]} == {("guess", 0)}


def test_timed_calls_read_distinct_weights(gpu, command):
    command(f"{TUNE} -m 4")
    assert len({address for config, address in gpu.launched if config == "slow"}) == 13 + 1  # and the small integers


def zero_last_element(work, tensors):
    work(tensors)
    tensors["out"][-1, -1] = 0


def fail_to_compile(work, tensors):
    raise LookupError("out of shared memory")


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        (zero_last_element, 1, "1 of 128 elements are out of bounds"),
        (lambda work, tensors: None, 1, "128 of 128"),
        (fail_to_compile, 0, "LookupError: out of shared memory"),
    ],
)
@pytest.mark.parametrize(("config", "best"), [("fast", "guess"), ("guess", "fast")])
def test_a_failing_config_is_named_and_never_stored(gpu, command, table, fault, status, reason, config, best):
    gpu.faults[config] = fault
    found, _, errors = command(f"{TUNE} -m 4")
    assert (found, stored(table)) == (status, {4: best})
    assert f"is not timed with {config}: {reason}" in errors


def zeroed(work, tensors):
    tensors["out"].zero_()


def negated(work, tensors):
    work(tensors)
    tensors["out"].neg_()


def without_the_last_128_of_k(work, tensors):
    a = tensors["a"].clone()
    a.view(torch.uint8)[..., -128:] = 0
    work(tensors | {"a": a})


@pytest.mark.parametrize("fault", [zeroed, negated, without_the_last_128_of_k])
@pytest.mark.parametrize("flags", ["", "--fast-accum"])
def test_a_loose_bound_lets_no_wrong_config_be_timed_or_stored(gpu, command, table, fault, flags):
    gpu.costs, gpu.faults["fast"], gpu.accumulator = {"guess": 10.0, "fast": 1.0}, fault, "hopper_fp8"
    case = f"-a fp8_row -w fp8_row -m 2 -n 8 -k 14336 {flags}"
    assert (command(f"tune {case}")[0], stored(table)) == (1, {2: "guess"})
    gpu.faults["guess"] = fault
    status, out, _ = command(f"bench {case}")
    assert (status, out) == (1, "")


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("-a fp8_row -w mxfp4 -n 32 --experts 9 --top-k 2", {("gate offsets gather", 9, 64, 8), ("offsets", 9, 64, 8)}),
        ("-a bf16 -w nvfp4 -n 32 --experts 3 --gate", {("gate offsets", 3, 32, 4)}),
        ("-a fp16 -w int4:float32:1x32:zero_point -n 32 --experts 3 --masked", {("counts", 3, 32, 4)}),
        ("-a nvfp4 -w nvfp4 -n 32 --gate", {("gate", 1, 32, 4)}),
        ("-a fp8_row --quantize --residual --norm", {("residual norm", 1, 0, 4)}),
        ("-a nvfp4 --quantize --gate --multiplier --hadamard", {("gate multiplier hadamard", 1, 0, 4)}),
        ("-a int4:float32:1x32:zero_point --quantize", {("", 1, 0, 4)}),
    ],
)
def test_every_feature_is_checked_tuned_and_timed(gpu, command, table, flags, rows):
    def unwritten_last_row(work, tensors):
        work(tensors)
        tensors.get("out", tensors.get("data")).view(torch.uint8)[..., -1, :] = 0x3B

    gpu.costs, gpu.faults["wrong"] = {"guess": 10.0, "fast": 8.0, "wrong": 1.0}, unwritten_last_row
    status, _, errors = command(f"tune {flags} -m 4 -k 64")
    found = read_table(table)[0]
    assert (status, errors.count("is not timed with wrong"), {row.config for row in found}) == (1, len(rows), {"fast"})
    assert {(row.key.options, row.key.batch, row.key.n, row.m) for row in found} == rows
    assert command(f"bench {flags} -m 4 -k 64 --output", times := table.with_name("times.csv"))[0] == 0
    assert times.read_text().count("fast") == len(rows)


def test_a_config_that_loses_the_gpu_is_passed_over_by_the_next_run(gpu, command, table):
    def lose_gpu(work, tensors):
        gpu.lost = len(tensors["a"]) == 8
        gpu.synchronize()
        work(tensors)

    gpu.faults["fast"] = lose_gpu
    status, _, errors = command(f"{TUNE} -m 4 8")
    assert (status, "faulted with fast" in errors, stored(table)) == (2, True, {4: "fast"})
    gpu.lost = False
    assert command(f"{TUNE} -m 4 8")[0] == 0
    assert stored(table) == {4: "fast", 8: "guess"}


def test_it_resumes_after_an_interrupt(gpu, command, table):
    def interrupt(work, tensors):
        if len(tensors["a"]) == 3:
            raise KeyboardInterrupt
        work(tensors)

    gpu.faults["slow"] = interrupt
    assert (command(f"{TUNE} -m 1 2 3 4")[0], stored(table)) == (130, {1: "fast", 2: "fast"})
    gpu.faults, gpu.costs["slow"] = {}, 1.0
    assert "2 tuned before, 2 faster" in command(f"{TUNE} -m 1 2 3 4")[1]
    assert stored(table) == {1: "fast", 2: "fast", 3: "slow", 4: "slow"}
    command(f"{TUNE} -m 1 --again")
    assert stored(table)[1] == "slow"


def test_a_stale_row_is_tuned_anew(gpu, command, table):
    command(f"{TUNE} -m 4")
    gpu.costs = {"guess": 10.0, "new": 5.0}
    command(f"{TUNE} -m 4")
    assert stored(table) == {4: "new"}


@pytest.mark.parametrize("retyped", [lambda text: text.replace(" ", "\xa0"), str.upper], ids=["spaces", "capitals"])
def test_a_row_that_was_pasted_or_retyped_is_used(gpu, command, table, retyped):
    gpu.costs = {"guess": 10.0, "very fast": 5.0}
    command(f"{TUNE} -m 4")
    table.write_bytes(retyped(table.read_text()).encode())
    store.forget_choices()
    assert dispatched(4) == "very fast"


def test_it_names_no_table_when_it_stored_nothing(gpu, command):
    status, out, _ = command("tune -a fp8_row -w fp8_row -m 1 -n 32 -k 13 --backend gluon")
    assert (status, out.splitlines()[-1]) == (2, "Nothing was stored.")


def test_a_failed_write_leaves_the_table_whole(gpu, command, table, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    command(f"{TUNE} -m 4")
    before = table.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    assert (command(f"{TUNE} -m 8")[0], table.read_bytes()) == (2, before)


def test_two_tuners_keep_each_others_rows_and_the_users_columns(gpu, command, table):
    command(f"{TUNE} -m 4")
    header, row = table.read_text().splitlines()
    table.write_text(f"{header},remark\n{row},mine\n")
    other = store.Store(table)
    command(f"{TUNE} -m 8")
    other.add(next(iter(other.rows.values()))._replace(m=5))
    other.save()
    assert {row.m: row.notes["remark"] for row in read_table(table)[0]} == {4: "mine", 5: "mine", 8: ""}


@pytest.mark.parametrize(("separator", "ending"), [(",", "\n"), (";", "\r\n")])
def test_saving_keeps_all_that_a_user_wrote(gpu, command, table, separator, ending):
    command(f"{TUNE} -m 4 5")
    header, four, five = table.read_text().splitlines()

    def content(*rows):
        lines = ["Our H100s", f"{header},Remark,", '# mind the "fan', *rows]
        return ending.join(lines).replace(",", separator).encode("cp1252")

    table.write_bytes(content(f"{four},größe,x", f"#{five}", "", "# the end"))
    gpu.costs["slow"] = 1.0
    assert command(f"{TUNE} -m 4 5 --again")[0] == 0
    comment, four, five = f"#{five}", *(row.replace("fast,8.00", "slow,1.00") for row in (four, five))
    assert table.read_bytes() == content(f"{four},größe,x", comment, "", "# the end", f"{five},,", "")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text + "1,sm90,12\n", "line 3: kernel is empty"),
        (lambda text: text.replace("\n1,", "\n2,"), "line 2: its version is 2"),
        (lambda text: "m,n,k\n1,2,3\n", "no line names the columns version"),
    ],
)
def test_a_table_that_cannot_be_read_is_not_rewritten(gpu, command, table, damage, message):
    command(f"{TUNE} -m 4")
    table.write_text(text := damage(table.read_text()))
    status, _, errors = command(f"{TUNE} -m 8")
    assert (status, message in errors, table.read_text()) == (2, True, text)


def test_a_file_of_cases_with_a_log(gpu, command, table, tmp_path):
    shapes, log = tmp_path / "shapes.csv", tmp_path / "log.jsonl"
    shapes.write_text(
        "activations,weights,batch,m,n,k\nbf16,int4_group128,,1,32,64\nfp8_row,fp8_row,,2,32,13\n"
        "mxfp8,,,3,,64\nmxfp8,mxfp4,3,4,32,64\nfp8_row,fp8_row,,5,2000000,2000000\nfloat32,int8_row,,6,8,16\n"
    )
    status, _, errors = command("tune --backend gluon --log", log, shapes)
    assert (status, sorted(stored(table))) == (2, [1, 3, 4, 6])
    assert "line 3: fp8_row x fp8_row M=2 N=32 K=13: no installed kernel" in errors
    assert "line 6: fp8_row x fp8_row M=5 N=2000000 K=2000000: it needs about" in errors
    first, *others = map(json.loads, log.read_text().splitlines())
    assert [first[name] for name in ("kernel", "activations", "m", "best")] == ["stand_in.gemm", "bfloat16", 1, "fast"]
    assert (first["times"], len(others)) == (pytest.approx(gpu.costs, rel=1e-3), 3)


@pytest.mark.emulated
def test_the_emulator_checks_and_neither_prints_nor_stores_a_time(command, table, tmp_path):
    log = tmp_path / "log.jsonl"
    status, out, _ = command("tune --target gfx950 --quantize -a mxfp4 -m 16 -k 256 --table", table, "--log", log)
    assert (status, table.parent.exists()) == (0, False)
    assert "2 configs of gluon.gfx950.quantize_mx are correct" in out
    assert json.loads(log.read_text())["times"] == {}
