"""Files of shapes: ours, AITER's, and as people save them."""

from pathlib import Path

import pytest

from narrowgemm._bench.cases import Case, Overrides, gather

FORMATS = Overrides(activations="fp8_row", weights="mxfp4")
CLEAN = [Case("fp8_row", "mxfp4", 16, 2112, 7168), Case("fp8_row", "mxfp4", 1000, 4096, 4096)]


def read(tmp_path, content, given=FORMATS, name="shapes.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return gather([tmp_path / name], given)


@pytest.mark.parametrize(
    "content",
    [
        "m,n,k\n16,2112,7168\n1000,4096,4096\n",
        "\ufeffM;N;K\r\n16;2112;7168\r\n;;\r\n1.000;4096;4096\r\n",
        "K\tN\tM\n7168\t2112\t16\n\n4096\t4096\t1000",
        'Our shapes,,\n,,\n M , N , K ,note\n16.0, 2112, 7168,"a, b"\n"1,000","4,096",4096,\n',
        "layer,m,n,k\nq,16,2.112E+03,7168\no,1000,4096,4096\nTotal,1016,6208,11264\n",
        "layer,m,n,k\n#1,16,2112,7168\n#2,1000,4096,4096\n#old,1,32,32\n# 3 more to come\n",
        "layer,m,n,k\nq,16,2112,7168\nsum,1000,4096,4096\n",
        "layer,m,n,k\ntotal,16,2112,7168\no,1000,4096,4096\nSum,1016,,\n",
        'm,n,k\n#4,32,32\n16,2112,7168\n# next, "the big one\n1000,4096,4096\nTotal,6208,11264\n',
        "l,m,n,k\nq,16,2112,7168\nSubtotal,16,2112,7168\no,1000,4096,4096\nSubtotal,1000,4096,4096\nTotal,1016,6208,11264",
        "m,n,k\n1.600E+01,2.112E+03,7168\n1.000E+03,4096,4096\n",
        "| m | n | k |\n|--:|---|:-:|\n| 16 | 2112 | 7168 |\n| 1000 | 4096 | 4096 |\n",
        "# columns: layer, m, n, k\n\nk;n;m\n7168;2112;16\n4096;4096;1000\n",
        "# m,n,k\n16,2112,7168\nm,n,k\n1000,4096,4096\n",
        "```csv\nm,n,k\n16,2112,7168\n1000,4096,4096\n```\n",
        "sep=;\nm;n;k\r16;2112;7168\r1000;4096;4096\r16;2112;7168\r",
        "m,n,k,note\n16,2112,7168,größe\nm,n,k,note\n1000,4096,4096,\n".encode("cp1252"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_cases(tmp_path, content):
    assert read(tmp_path, content) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k\n16,2112,7168\n\nx,1,2\n4,0,32\n", r"(?s)line 4: m is 'x'.*line 5: n is '0'"),
        ("m,n,k\n16,2112\n", "line 2: k is empty"),
        ("m,n,k\n16,2,112,7168\n", "line 2: it has 4 cells"),
        ("m,n,k,note\n16,2,048,7168\n", "line 2: 2,048 fills two cells"),
        ("m,n,k\n16,32,33\n", "line 2: .*K"),
        ("m\tn\tk\n1.000\t32\t32\n", "may be 1 or 1000"),
        ("m,n,k,M\n1,2,4,8\n", "names the column m twice"),
        ("m,n,k\n3.28E+04,32,32\n", "line 2: m is '3.28E.*in digits"),
        ("m,n,k\n1.65E+01,32,32\n", "line 2: m is '1.65E.*in digits"),
        ("m,k\n1,32\n", "line 2: the file has no column n"),
        ("m,n,k,experts,top_k\n1,33,32,4,2\n", "line 2: n is 33"),
        ("m,n,k\n", "no rows"),
        ("m,n,k\n1,2,4\n#REF!,2,4\n#N/A,2,4\n", "(?s)line 3: m is '#REF!'.*line 4: m is '#N/A'"),
        ("m,n,k,top_k\n1,32,32,2\n", "line 2: top_k is 2, but there are no experts"),
        ("m,n,k,options\n1,32,32,norm\n", "line 2: norm is an option of quantizers"),
        ("layer,m,n,k\n#2,x,32,32\n", "line 2: m is 'x'"),
        ("m,n,k\n1,2,4\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_layers_columns_and_options_are_read_as_people_spell_them(tmp_path, capsys):
    cases = read(tmp_path, "Model,M,N,K,Experts,TopK,Options\nq,1E+00,32,64,8,2,Fast-Accum; --batch-invariant\n")
    assert cases == [Case("fp8_row", "mxfp4", 1, 32, 64, 1, ("fast_accum", "batch_invariant"), 8, 2)]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("column", "meant"),
    [("num_experts", "experts"), ("num_experts_per_tok", "top_k"), ("Batch size", "batch"), ("fast_accum", "options")],
)
def test_a_column_that_looks_like_one_of_ours_is_named_as_unread(tmp_path, capsys, column, meant):
    assert read(tmp_path, f"m,n,k,{column}\n16,2112,7168,8\n") == CLEAN[:1]
    assert capsys.readouterr().err.endswith(f"is not read; if it should count, use a column named {meant}\n")


def test_flags_can_take_the_place_of_every_size(tmp_path):
    given = Overrides({"m": [16], "n": [2112], "k": [7168]})
    assert read(tmp_path, "Our modes\nactivations;weights\nfp8_row;mxfp4\n", given) == CLEAN[:1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Overrides(activations="fp8_row", weights="int4:float16:1x33"), "weights is 'int4:float16:1x33': .*16"),
        (Overrides(activations="fp8_row", options=("hadamard",), quantize=True), "line 2: k is 48, .* blocks of 32"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused_with_its_cause(tmp_path, given, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, "m,n,k\n1,32,48\n", given)


@pytest.mark.parametrize(
    ("name", "content", "formats"),
    [
        (
            "a8w8_bpreshuffle_tuned_gemm.csv",
            "gfx,cu_num,M,N,K,q_dtype_w,kernelId,splitK,us\ngfx950,256,16,2112,7168,torch.float8_e4m3fn,3,0,9.1\n",
            ("fp8_row", "fp8_row"),
        ),
        ("a8w8_untuned_gemm.csv", "M,N,K,q_dtype_w\n16,2112,7168,torch.int8\n", ("int8_row", "int8_row")),
        ("a8w8_blockscale_untuned_gemm.csv", "M,N,K\n16,2112,7168\n", ("fp8_group128", "fp8_block128")),
        ("A4W4_Blockscale_tuned_gemm.CSV", "cu_num,M,N,K\n256,16,2112,7168\n", ("mxfp4", "mxfp4")),
    ],
)
def test_aiters_tables_name_their_formats(tmp_path, name, content, formats):
    assert read(tmp_path, content, Overrides(), name) == [Case(*formats, 16, 2112, 7168)]


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("wan2.2", (75600, 13824, 5120)),
        ("deepseek-v3", (16, 2112, 7168)),
        ("llama-3", (1, 6144, 4096)),
        ("qwen3", (8192, 5120, 25600)),
        ("gpt-oss", (64, 2880, 2880)),
        ("experts", (16, 768, 2048, 1, (), 128, 8)),
    ],
)
def test_the_shipped_shapes_are_read(model, shape):
    assert Case("fp8_row", "mxfp4", *shape) in gather([Path(__file__).parents[3] / "shapes" / f"{model}.csv"], FORMATS)
