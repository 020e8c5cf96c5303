import pytest
import torch

from labkit.inplace.advising import advise
from tests.inplace.advising.programs import checked_advice, inputs, load

pytestmark = pytest.mark.usefixtures("small_heap")

# Each body is the inside of `f(x, y)`, after `h = x @ y`. `h + 1` is the expression on trial.
UNSAFE = {
    "argument": ("h = x; return h + 1", "caller"),
    "view of an argument": ("h = x.t(); return h + 1", "caller"),
    "argument through a no-op": ("h = x.contiguous().double(); return h + 1", "caller"),
    "saved earlier": ("s = h.sin(); return h + 1, s", "saved"),
    "saved as a result": ("h = h.exp(); return h + 1", "saved"),
    "saved through a view": ("s = h.t() @ y; return h + 1, s", "saved"),
    "saved by a custom Function": ("s = Square.apply(h); return h + 1, s", "saved"),
    "kept on a ctx": ("s = Stash.apply(h); return h + 1, s", "escapes"),
    "view from a custom Function": ("h = Same.apply(h); return h + 1", "autograd"),
    "read later": ("r = h + 1; return r, h.sum()", "read"),
    "read later by tolist": ("r = h + 1; h.tolist(); return r", "read"),
    "read later in a list": ("r = h + 1; return torch.cat([r, h])", "read"),
    "written later": ("r = h + 1; h.zero_(); return r", "read"),
    "gradient taken later": ("r = h + 1; return torch.autograd.grad(r.sum(), h)[0]", "read"),
    "detached alias": ("d = h.detach(); r = h + 1; return r, d.sum()", "alias"),
    "data alias": ("d = h.data; r = h + 1; return r, d.sum()", "alias"),
    "numpy alias": ("n = h.detach().numpy(); r = h + 1; return r, torch.tensor(n.sum())", "alias"),
    "raw pointer": ("h.data_ptr(); return h + 1", "alias"),
    "numpy's memory": ("h = torch.from_numpy(ARRAY); return h + 1", "outside"),
    "global": ("h = GLOBAL; return h + 1", "outside"),
    "parameter": ("h = NORM.weight; return h + 1", "parameter"),
    "buffer": ("h = NORM.running_mean; return h + 1", "parameter"),
    "returned": ("return h + 1, h", "escapes"),
    "stored in a global": ("kept.append(h); return h + 1", "escapes"),
    "view stored in a global": ("kept.append(h[0]); return h + 1", "escapes"),
    "stored in a closure": ("f.later = lambda: h; return h + 1", "escapes"),
    "stored by a forward hook": ("h = HOOKED(h); return h + 1", "escapes"),
    "expanded": ("h = h.sum(0).expand(4, 4); return h + 1", "overlap"),
    "sliding windows": ("h = h.view(-1).unfold(0, 2, 1); return h + 1", "overlap"),
    "slice": ("h = h[:2]; return h + 1", "alias"),
    "promoted": ("h = h > 0; return h + 1", "dtype"),
    "leaf": ("h = torch.ones(4).requires_grad_(); return h + 1", "autograd"),
    "view of a leaf": ("h = torch.ones(4).requires_grad_().view(2, 2); return h + 1", "autograd"),
    "one of several views": ("(h,) = h.chunk(1); return h + 1", "autograd"),
    "under no_grad": ("with torch.no_grad(): return h + 1", "autograd"),
    "retained gradient": ("h.retain_grad(); return h + 1", "autograd"),
    "gradient hook": ("h.register_hook(lambda g: g); return h + 1", "autograd"),
    "inference tensor": ("with torch.inference_mode(): h = x @ y\n    return h + 1", "autograd"),
    "identity": ("r = h + 1; return r if r is h else r.clone()", "alias"),
    "result reshaped": ("r = h + 1; r.unsqueeze_(0); return r.view(h.shape)", "alias"),
    "subclass": ("h = h.as_subclass(Tagged); return h + 1", "opaque"),
    "Python attribute": ("h.tag = 1; return h + 1", "opaque"),
    "values of a sparse tensor": (
        "h = h[0].detach().clone(); s = torch.sparse_coo_tensor([[0, 1, 2, 3]], h, check_invariants=True)\n"
        "    return h + 1, s.to_dense()",
        "opaque",
    ),
    "input of a checkpoint": (
        "s = checkpoint(lambda: h.sin(), use_reentrant=False); return h + 1, s",
        "opaque",
    ),
}

SCENERY = """
import numpy
kept, GLOBAL, ARRAY, NORM, HOOKED = [], torch.ones(4), numpy.ones(4), nn.BatchNorm1d(4), nn.Identity()
HOOKED.register_forward_hook(lambda module, args, output: kept.append(output))
class Tagged(torch.Tensor): pass
class Square(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: ctx.save_for_backward(t) or t.square())
    backward = staticmethod(lambda ctx, g: 2 * g * ctx.saved_tensors[0])
class Stash(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: setattr(ctx, "t", t.detach()) or t.square())
    backward = staticmethod(lambda ctx, g: 2 * g * ctx.t)
class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: t.view_as(t))
    backward = staticmethod(lambda ctx, g: g)
"""


def program(body):
    return f"def f(x, y):\n    h = x @ y\n    {body}\n{SCENERY}"


def refusal_of(advice, expression):
    (refusal,) = [r for r in advice.refusals if r.expression == expression]
    return refusal


@pytest.mark.parametrize(("body", "kind"), UNSAFE.values(), ids=UNSAFE)
def test_refuses(tmp_path, body, kind):
    assert refusal_of(checked_advice(tmp_path, program(body)), "h + 1").kind == kind


@pytest.mark.parametrize(
    "body",
    [
        "return h + 1",
        "s = h.sum(); return h + 1, s",
        "h.tolist(); return h + 1",
        "return (h + 1).view(h.shape[0], h.size(1))",
        "d = h.detach(); s = d.sum(); return h + 1, s",
        "h = h.t(); return h + 1",
        "h = torch.tensor([1.0]); return h + 1",
        "cycle = [h]; cycle.append(cycle); return h + 1",
        "return (h + 1) @ y",
    ],
)
def test_accepts(tmp_path, body):
    assert [e.after for e in checked_advice(tmp_path, program(body)).edits] == ["h.add_(1)"]


@pytest.mark.parametrize(
    ("expression", "kinds"),
    [
        ("h * y", ["saved", "caller"]),
        ("h.sum(0) + x", ["broadcast", "caller"]),
        ("h.float() + x", ["dtype", "caller"]),
        ("h + h.t()", ["overlap", "overlap"]),
        ("x.detach() / h.detach()", ["caller", "order"]),
        ("2 ** h.detach()", ["order"]),
        ("h.tanh().t() + (x @ x)", ["saved", "order"]),
        ("F.gelu(h.detach())", ["form"]),
        ("nn.ReLU()(h)", ["form"]),
        ("torch.add(*[h, h])", ["form"]),
        ("h > 0", ["dtype"]),
    ],
)
def test_gives_a_reason_for_each_operand(tmp_path, expression, kinds):
    refusal = refusal_of(checked_advice(tmp_path, program(f"return {expression}")), expression)
    assert [obstacle.kind for obstacle in refusal.obstacles] == kinds


def test_reasons_name_the_line(tmp_path):
    source = """
    def f(x, y):
        a, b = x @ y, y @ x
        s = a @ y
        return (a + 1, b + 1,
                s, b.sum())
    """
    advice = checked_advice(tmp_path, source)
    assert refusal_of(advice, "a + 1").reason == "`a` is saved for backward by line 4"
    assert refusal_of(advice, "b + 1").reason == "`b` is read later at line 6"
    assert refusal_of(advice, "a + 1").obstacles[0].location.text == "s = a @ y"


def test_inference_frees_what_training_saves(tmp_path):
    source = "def f(x, y): return (x @ y).sigmoid() * y"
    assert [e.after for e in checked_advice(tmp_path, source).edits] == ["(x @ y).sigmoid_()"]
    assert len(checked_advice(tmp_path, source, training=False).edits) == 2


def test_a_loop_is_safe_only_if_every_pass_is(tmp_path):
    source = """
    def f(x, y):
        for _ in range(3):
            x = x + 1
        for _ in range(3):
            x = x + 2
        return x
    """
    advice = checked_advice(tmp_path, source)
    assert refusal_of(advice, "x + 1").reason == "`x` is the caller's tensor (in 1 of 3 runs)"
    assert [(e.after, e.runs, e.saved_bytes) for e in advice.edits] == [("x.add_(2)", 3, 3 * 16 * 8)]


@pytest.mark.parametrize(
    ("other_use", "kind"),
    [
        ("double(x)", "caller"),
        ("double(3)", "opaque"),
        ("r.register_hook(double)", "opaque"),
        ("ThreadPoolExecutor(1).submit(double, x).result()", "opaque"),
    ],
)
def test_a_helper_is_safe_only_if_every_call_is(tmp_path, other_use, kind):
    source = f"""
    from concurrent.futures import ThreadPoolExecutor
    def double(t): return t * 2
    def f(x, y):
        r = double(x @ y)
        {other_use}
        return r
    """
    assert refusal_of(checked_advice(tmp_path, source), "t * 2").kind == kind


@pytest.mark.parametrize("reentrant", [True, False])
def test_nothing_inside_a_checkpoint_is_edited(tmp_path, reentrant):
    source = f"""
    def inner(t):
        h = t @ t
        return h.sin(), h + 1
    def f(x, y): return checkpoint(inner, x, use_reentrant={reentrant})
    """
    advice = checked_advice(tmp_path, source)
    assert not advice.edits
    assert any("checkpoint" in note for note in advice.notes)


def test_an_operand_that_the_other_rebinds_is_not_moved(tmp_path):
    source = """
    def f(x, y):
        def advance():
            nonlocal x
            x = x.clone()
            return y @ y
        return x + advance()
    """
    assert refusal_of(checked_advice(tmp_path, source), "x + advance()").obstacles[1].kind == "order"


def test_says_when_strides_change(tmp_path):
    (edit,) = checked_advice(tmp_path, "def f(x, y): x = x.t(); return x + y @ y").edits
    assert edit.strides == ((1, 4), (4, 1))
    assert "strides change" in str(edit)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("r.view(-1)", "RuntimeError"),
        ("r.t().contiguous()", "share memory"),
        ("r.as_strided((4,), (1,))", "results changed"),
    ],
)
def test_refuses_new_strides_that_later_code_notices(tmp_path, ending, words):
    source = f"""
    def f(x, y):
        r = x + (y @ y).t()
        return {ending}, y @ x + 1
    """
    advice = checked_advice(tmp_path, source)
    (refusal,) = advice.refusals
    assert refusal.kind == "strides" and words in refusal.reason
    assert [e.after for e in advice.edits] == ["(y @ x).add_(1)"]


def test_edits_that_are_unsafe_only_together(tmp_path):
    # The first edit turns `contiguous` into an alias of r, which the second would then overwrite.
    source = """
    def f(x, y):
        x = x.t()
        r = x + y @ y
        return r.contiguous() * 2, r.sum()
    """
    advice = checked_advice(tmp_path, source)
    assert not advice.edits and [refusal.kind for refusal in advice.refusals] == ["strides", "alias"]


def test_autocast_decides_the_dtype(tmp_path):
    source = """
    def f(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ y + x
    """
    advice = checked_advice(tmp_path, source, lambda: [t.detach().float() for t in inputs()])
    assert advice.refusals[0].kind == "dtype"


@pytest.mark.gpu
def test_on_cuda(tmp_path):
    namespace, _, _ = load(tmp_path, "def f(x, y): return F.dropout((x @ y).tanh() * 2) + x")
    advice = advise(namespace["f"], *(torch.randn(4, 4, device="cuda", requires_grad=True) for _ in "xy"))
    assert len(advice.edits) == 2
    assert [r.kind for r in advice.refusals] == ["saved"]
