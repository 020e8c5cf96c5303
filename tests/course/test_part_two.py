"""The code that lessons 16 and 17 show, against torch and transformers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.lesson_code import cells_of, lesson_code
from labkit import host
from labkit.kernels.building import PRELUDE
from labkit.workloads import smollm
from labkit.workloads.triton_files import imported, interpreted, triton_on_the_gpu

pytestmark = [
    pytest.mark.skipif(not host("cpu").cpp, reason="needs a C++ compiler"),
    pytest.mark.xdist_group("part-two"),
]
TRITON = Path(__file__).parents[2] / ".envs" / "triton"
PRODUCTS = ["naive", "reordered", "vectors", "tiles"]
few, sides = settings(max_examples=12), st.integers(1, 70)


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def kernels():
    return lesson_code("16", *PRODUCTS, "product", "affine", "online_attention", "in_cpp", "in_torch")


@few
@given(m=sides, n=sides, k=sides)
def test_each_product_equals_torchs(kernels, m, n, k):
    a, b = torch.randn(m, k), torch.randn(n, k).T
    for name in PRODUCTS:
        close(kernels.product(getattr(kernels, name), a, b), a @ b)


@few
@given(shape=st.tuples(*[st.integers(1, 7)] * 4))
def test_the_pointwise_kernels_equal_torchs(kernels, shape):
    x, (w, b) = 3 * torch.randn(shape), torch.randn(2, 1, shape[1], 1, 1)
    close(kernels.affine(x, w, b), x * w + b)
    close(kernels.in_cpp(x), F.hardswish(x))


@few
@given(queries=sides, keys=sides, block=sides)
def test_online_attention_is_exact(kernels, queries, keys, block):
    q, (k, v) = 10 * torch.randn(queries, 8), torch.randn(2, keys, 8)
    close(kernels.online_attention(q, k, v, block), F.scaled_dot_product_attention(q, k, v, scale=1.0))


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs a compiler for ARM")
@pytest.mark.parametrize("number", ["16", "17"])
def test_the_cpp_builds_for_arm(number):
    for cell in (cell for cell in cells_of(number) if cell.startswith("%%cpp")):
        command = [
            "aarch64-linux-gnu-g++",
            "-std=c++17",
            "-include",
            PRELUDE,
            "-c",
            "-o",
            os.devnull,
            "-xc++",
            "-",
        ]
        assert subprocess.run(command, input=cell.partition("\n")[2], text=True).returncode == 0


@pytest.fixture
def triton_file(tmp_path):
    (cell,) = (cell for cell in cells_of("16") if cell.startswith("%%writefile"))
    (path := tmp_path / "my_kernels.py").write_text(cell.partition("\n")[2])
    return path


@pytest.mark.skipif(not (TRITON / "triton").exists(), reason="needs `make triton`")
def test_the_triton_kernels_equal_torchs_in_the_interpreter(triton_file, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TRITON), prepend=os.pathsep)
    a, b, x = torch.randn(67, 33), torch.randn(130, 33).T, 50 * torch.randn(2, 2049)
    got = interpreted(triton_file, {"mm": [a, b], "softmax": [x]})
    close(got, {"mm": a @ b, "softmax": x.softmax(-1)})


def test_a_file_is_imported_as_it_is_now(tmp_path):
    for value in (1, 2):
        (tmp_path / "mine.py").write_text(f"def f():\n    return {value}\n")
        assert imported(tmp_path / "mine.py").f() == value


@pytest.mark.gpu
def test_the_triton_kernels_equal_torchs_on_a_gpu(triton_file):
    if not (feature := triton_on_the_gpu()):
        pytest.skip(feature.reason)
    mine, (a, b) = imported(triton_file), torch.randn(2, 1031, 1031, device="cuda") / 8
    close(mine.mm(a, b), a @ b)
    close(mine.softmax(a), a.softmax(-1))


@pytest.fixture(scope="module")
def decoder():
    return lesson_code("17", "generate", "speculate", "question", "ours", "int8_linear", "quantize")


@few
@given(m=st.integers(1, 9), n=st.integers(1, 9), k=st.integers(1, 5))
def test_the_decoders_kernels_equal_torchs(decoder, m, n, k):
    x, w = torch.randn(1, m, 16 * k), torch.randn(4 * n, 16 * k)
    close(decoder.ours["linear"](x, w), F.linear(x, w))
    close(decoder.ours["norm"](x[..., n:], w[0, n:]), decoder.rms_norm(x[..., n:], w[0, n:]))
    whole, scales = quantized = decoder.quantize(w)
    close(decoder.int8_linear(x, quantized), F.linear(x, whole * scales[:, None]))
    assert ((whole * scales[:, None] - w).abs() <= 0.501 * scales[:, None]).all()


def test_the_logits_are_those_of_transformers(decoder):
    transformers = pytest.importorskip("transformers")
    if decoder.smol.why_random:
        pytest.skip(decoder.smol.why_random)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(smollm.NAME, dtype=torch.float32)
    tokens = torch.tensor(decoder.smol.encode(smollm.TEXT)[:24]).view(2, 12)
    with torch.no_grad():
        want = theirs(tokens).logits
    for kernels in ({}, decoder.ours):
        cache = decoder.new_cache(2, 12)
        got = [
            decoder.forward(tokens[:, start:end], cache, start, last=end - start, **kernels)
            for start, end in [(0, 8), (8, 9), (9, 12)]  # prefill, one step, and several tokens after a cache
        ]
        torch.testing.assert_close(torch.cat(got, 1), want, rtol=1e-3, atol=1e-3)


def test_guessing_changes_no_token_and_saves_steps_on_a_quotation(decoder):
    def keep(guesses, choices):
        return choices[: [*map(int.__eq__, guesses, choices), False].index(False) + 1]

    prompt = torch.tensor([decoder.smol.encode("red green blue pink grey " * 3 + "red")])
    answer, steps = decoder.speculate(prompt, 8, keep)
    assert answer == decoder.generate(prompt, 8)[0].tolist() and (steps < 5 or decoder.smol.why_random)


def test_without_a_network_the_weights_are_random_and_of_the_same_shapes(decoder, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    offline = smollm.download()
    assert "LocalEntryNotFoundError" in offline.why_random and len(offline.encode(smollm.TEXT)) > 100
    assert [w.shape for w in offline.weights.matrices] == [w.shape for w in decoder.weights.matrices]
    answer = decoder.generate(offline.chat("Why?"), 2, weights=offline.weights)
    assert offline.decode(answer[0].tolist()).count("<") == 2
