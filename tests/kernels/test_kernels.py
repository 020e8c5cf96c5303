"""Building C++, calling it, and surviving it."""

import pytest
import torch

from labkit import compare, host
from labkit.course.cells.shipped import Shipped
from labkit.course.cells.statements import statements_of
from labkit.course.syllabus import notebooks_folder
from labkit.kernels import KernelError, build
from labkit.machine import cpp, features

pytestmark = pytest.mark.skipif(not host("cpu").cpp, reason="needs a C++ compiler")

SOURCE = """
#include <cassert>
#include <cstdlib>
void scale(const float* x, float* out, float by, int n) { for (int i = 0; i < n; i++) out[i] = x[i] * by; }
void mixed(const int8_t* x, int64_t* out, double* half, int64_t n) { out[0] = x[0] + n; half[0] = n / 2.0; }
void write_at(float* x, int i) { x[i] = 1; }
void read_at(const float* x, float* out, int i) { out[0] = x[i]; }
void forever(float* x) { for (volatile int i = 0; i < 1;) x[0] = 1; }
void null(float* x) { *(volatile float*)0 = x[0]; }
void fails(float* x) { assert(x[0] > 0); }
void throws(float* x) { throw 1; }
void leaves(float* x) { std::exit(0); }
"""


@pytest.fixture(scope="module")
def kernels():
    return build("scale mixed write_at read_at forever null fails throws leaves", SOURCE)


def test_tensors_and_numbers_arrive(kernels):
    x, out = torch.randn(33), torch.empty(33)
    kernels["scale"](x, out, 2, 33)
    assert torch.equal(out, 2 * x) and repr(kernels["scale"]) == "scale(float*, float*, float, int)"
    whole, half = torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.float64)
    kernels["mixed"](torch.tensor([-3], dtype=torch.int8), whole, half, 2**40 + 1)
    assert (whole.item(), half.item()) == (2**40 - 2, 2**39 + 0.5)
    kernels["scale"](torch.empty(0), torch.empty(0), 2.0, 0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: (x.double(), x, 1, 4), "float32, and is float64"),
        (lambda x: (torch.ones(8)[::2], x, 1, 4), "contiguous"),
        (lambda x: (x.to("meta"), x, 1, 4), "on the CPU"),
        (lambda x: (x.tolist(), x, 1, 4), "a tensor, and is a list"),
        (lambda x: (x, x, x, 4), "a number, and is a Tensor"),
        (lambda x: (x, x, 1, 4.0), "fits 32 bits"),
        (lambda x: (x, x, 1, 2**31), "fits 32 bits"),
        (lambda x: (x, x, 1), "takes 4 arguments, and got 3"),
    ],
)
def test_a_wrong_argument_is_refused_even_after_a_good_call(kernels, change, words):
    kernels["scale"](x := torch.ones(4), x, 1, 4)
    with pytest.raises(TypeError, match=words):
        kernels["scale"](*change(x))


@pytest.mark.parametrize("index", [-1, 10, 15, 16, 5000, -5000, 10**7])
def test_a_write_outside_the_tensor_is_named_and_touches_nothing(kernels, index):
    kernels["write_at"](torch.zeros(10), 9)
    memory = torch.zeros(48)
    with pytest.raises(KernelError, match=f"element {index:,} of argument 1, which has 10 elements"):
        kernels["write_at"](memory[16:26], index)
    assert not memory.any()


def test_a_read_past_the_end_is_named(kernels):
    with pytest.raises(KernelError, match="reached for element 32 of argument 1"):
        kernels["read_at"](torch.zeros(32), torch.zeros(1), 32)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("forever", "did not end within 0.5 s"),
        ("null", "memory that is not its own"),
        ("fails", "aborted"),
        ("throws", "aborted"),
        ("leaves", "ended its process"),
    ],
)
def test_a_kernel_that_does_not_return_costs_only_the_call(kernels, name, words):
    kernels["forever"].limit_s = 0.5
    with pytest.raises(KernelError, match=words):
        kernels[name](x := torch.zeros(1))
    assert x.item() == 0


def test_a_race_shows_a_kernels_failure_without_the_frames(kernels):
    with pytest.raises(RuntimeError) as failure:
        compare({"null": lambda: kernels["null"](torch.zeros(1))})
    assert [line[:19] for line in failure.value._render_traceback_()] == ["KernelError: `null`"]


def test_each_set_of_sizes_is_tried_once(kernels, monkeypatch):
    monkeypatch.setattr("labkit.kernels.kernel.try_apart", lambda *args: tried.append(args[2][-1]))
    tried, x = [], torch.ones(7)
    for by, n in [(1.0, 7), (2.0, 7), (1.0, 6), (1.0, 7)]:
        kernels["scale"](x, x, by, n)
    compare({"scale": lambda: kernels["scale"](x, x, 1.0, 5)}, restore=True, budget_s=0.1)
    assert tried == [7, 6, 5]


@pytest.mark.parametrize(
    ("header", "source", "words"),
    [
        ("f", "\nvoid f(float* x) {\n  x[0] = size;\n}", r"Line 3 does not compile: x\[0\] = size;"),
        ("f", "#include <nothing.h>\nvoid f(float* x) {}", "Line 1 does not compile"),
        ("f g", "void f(float* x) {}", r"needs one function `void g\(…\)`"),
        ("f", "int f(float* x) { return 0; }", r"needs one function `void f\(…\)`"),
        ("f", "void f(float* x) {\n  x[0] = 1;", "brace"),
        ("f", "void f(bool* x) {}", "Parameter 1 of `f` must be one of"),
        ("f", "void other(); void f(float* x) { other(); }", "other"),
        ("f -fno-such-flag", "void f(float* x) {}", "no-such-flag"),
        ("", "void f(float* x) {}", "Name the functions"),
    ],
)
def test_source_that_cannot_be_built_names_the_cause(header, source, words):
    with pytest.raises(KernelError, match=words):
        build(header, source)


def test_a_missing_compiler_is_a_feature_that_does_not_work(monkeypatch):
    monkeypatch.setenv("CXX", "/nonexistent")
    monkeypatch.setattr(features, "compiler_command", cpp.compiler_command.__wrapped__)
    assert features.probe_cpp.__wrapped__().reason == "no C++ compiler was found"


def test_a_lesson_sees_an_edit_of_cpp_but_not_of_its_comments():
    cell = "%%cpp f g -O1\nvoid f(float* x) {\n  x[0] = 1;  // one\n}"
    (shipped,), (reworded,), (edited,) = (
        statements_of(text) for text in (cell, cell.replace("  // one", ""), cell.replace("= 1", "= 2"))
    )
    assert shipped.assigns == {"f", "g"} and shipped.key == reworded.key != edited.key


def test_the_exercise_in_cpp_invites_edits_and_the_lessons_own_kernels_do_not():
    cells = Shipped(notebooks_folder() / "16-write-a-kernel.ipynb").cells
    assert [c.source.split()[1] for c in cells if c.invites_edits and "%%cpp" in c.source] == [
        "matvec",
        "my_loop",
    ]
