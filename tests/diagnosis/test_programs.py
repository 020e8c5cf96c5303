"""Real training code: it gets the same results, its steps are found, and nothing of labkit's is left."""

import gc
import linecache
import pickle
import runpy
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

from labkit import diagnose, footprint
from labkit.core import clock
from labkit.core.settings import preserved_state
from labkit.core.values import identical
from labkit.diagnosis.errors import NoTorchWork
from labkit.diagnosis.reporting import Diagnosis
from labkit.internals.autograd import global_hook_tables
from labkit.internals.profiler import profiler_is_running
from labkit.machine.processes import run_python
from labkit.recording import inspection
from labkit.recording.snapshots import stack_of_thread

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

START = """
from torch.utils.checkpoint import checkpoint
model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.BatchNorm1d(8), nn.Linear(8, 8))
optimizer = torch.optim.AdamW(model.parameters())
data = torch.utils.data.TensorDataset(torch.randn(48, 8))
def batches(**options):
    return (x.requires_grad_() for (x,) in torch.utils.data.DataLoader(data, 4, shuffle=True, **options))
def learn(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
PROGRAMS = {
    "plain": (12, "for x in batches(): learn(model(x).sum())"),
    "workers": (12, "for x in batches(num_workers=1): learn(model(x).sum())"),
    "accumulation": (
        4,
        "for n, x in enumerate(batches(), 1):\n  model(x).sum().backward()\n"
        "  if n % 3 == 0: optimizer.step()",
    ),
    "checkpoint": (12, "for x in batches(): learn(checkpoint(model, x, use_reentrant=False).sum())"),
    "reentrant checkpoint": (12, "for x in batches(): learn(checkpoint(model, x, use_reentrant=True).sum())"),
    "two optimizers": (
        12,
        "other = torch.optim.SGD(model[0].parameters(), 0.1)\nfor x in batches():\n"
        "  learn(model(x).sum())\n  other.step()",
    ),
    "closure": (
        3,
        "o = torch.optim.LBFGS(model.parameters(), max_iter=2)\ndef f():\n  o.zero_grad(); "
        "l = model(data[:][0]).square().mean(); l.backward(); return l\n"
        "for _ in range(3): o.step(f)",
    ),
    "no optimizer": (
        12,
        "for x in batches():\n  model(x).sum().backward()\n"
        "  with torch.no_grad(): model[0].bias -= model[0].bias.grad",
    ),
    "inference": (12, "with torch.inference_mode():\n  for x in batches(): model(x)"),
    "double backward": (
        12,
        "for x in batches():\n  (g,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)\n"
        "  learn(g.square().sum())",
    ),
    "one long range": (
        12,
        "with torch.profiler.record_function('all'):\n  for x in batches(): learn(model(x).sum())",
    ),
    "compiled": (
        12,
        "fast = torch.compile(model, backend='aot_eager')\nfor x in batches(): learn(fast(x).sum())",
    ),
    "compiled step": (
        12,
        "step = torch.compile(lambda x: learn(model(x).sum()), backend='eager')\nfor x in batches(): step(x)",
    ),
    "pickles its model": (
        12,
        "import pickle\nfor x in batches(): learn(model(x).sum()); pickle.loads(pickle.dumps(model))",
    ),
    "prints tensors": (12, "for x in batches(): learn(model(x).sum()); str(model(x))"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_results_are_those_of_a_plain_run(name, run, script):
    steps, source = PROGRAMS[name]

    def compiles():
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] if "compiled" in name else 0

    def outcome(variables, before):
        return variables["model"].state_dict(), variables["drawn"], compiles() - before

    source = f"{START}{source}\ndrawn = torch.rand(2)"
    with preserved_state():
        torch.manual_seed(0), torch.compiler.reset()
        before = compiles()
        expected = outcome(runpy.run_path(str(script(source, "plain.py")), run_name="__main__"), before)
    torch.compiler.reset()
    before = compiles()
    result, variables = run(source)
    assert identical(outcome(variables, before), expected)
    assert result.steps == steps and result.memory.by_kind["weights"] > 0


@pytest.mark.parametrize(
    "call",
    ["model(x)", "checkpoint(model, x, use_reentrant=False)", "checkpoint(model, x, use_reentrant=True)"],
)
def test_backward_is_charged_to_the_forward_line_and_module(call, run, spend):
    source = f"""{START}
class Costly(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(library)
class Layer(nn.Module):
    def forward(self, x):
        return Costly.apply(x)  # cause
model.append(Layer())
for x in batches(): learn({call}.sum())
"""

    def library(ctx, grad):
        spend(1)
        return grad

    library.__code__ = library.__code__.replace(co_filename="<frozen library>")
    result, _ = run(source, library=library)
    (line,) = result.lines
    assert line.location.text.endswith("# cause") and line.backward_seconds == line.seconds > 0
    assert [module.name for module in result.modules if module.own_seconds] == ["model.4"]


def test_the_peak_is_footprints_and_has_lines():
    model, x = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 4)), torch.randn(256, 64)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        loss = model(x).sum()
        loss.backward()
        optimizer.step()

    result = diagnose(lambda: [step() for _ in range(4)])
    assert result.memory.by_kind == footprint(step).at_high_water
    saved = next(held for held in result.memory.by_line if held.kind == "saved activations")
    assert (saved.nbytes, saved.location.text) == (256 * 512 * 4, "loss = model(x).sum()")
    assert diagnose(lambda: [step() for _ in range(6)]).counts == result.counts


def test_a_single_step_gets_a_report_and_a_note():
    model = nn.Linear(4, 4)
    result = diagnose(lambda x, *, scale: (model(x) * scale).sum().backward(), torch.ones(4), scale=2)
    assert result.steps == 1 and result.counts.operators > 3 and "No repeated step" in result.notes[0]
    assert model.bias.grad.tolist() == [2] * 4


def test_a_loop_with_no_model_has_steps(run, spend):
    source = (
        "x = torch.ones(3)\nfor _ in range(2): x = x + 1\nfor _ in range(4):\n  for _ in range(3): x = x * 2"
    )
    result, _ = run(source)
    assert (result.steps, result.step_marker) == (4, "turn of the loop")


def test_workers_send_the_line_that_they_are_in(run):
    result, _ = run(
        """
        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, i):
                time.sleep(0.05)  # in a worker
                return torch.ones(2)
        model = nn.Linear(2, 2)
        for x in torch.utils.data.DataLoader(Slow(), num_workers=1, multiprocessing_context="fork"):
            model(x).sum().backward()
        """
    )
    assert any(line.location.text.endswith("# in a worker") for line in result.lines)


def test_a_busy_thread_is_noticed_and_gets_back_the_usual_switch_interval(run, monkeypatch):
    monkeypatch.setattr("labkit.recording.sampling.BUSY", 0.001)  # on a crowded machine it gets little time
    _, variables = run(
        """
        import sys, threading
        def prefetch():
            while not done: sum(range(1000))  # on the thread
        done, model, usual = False, nn.Linear(2, 2), False
        (thread := threading.Thread(target=prefetch, name="prefetch")).start()
        for step in range(10**5):
            model(torch.ones(2)).sum().backward()
            if step > 8 and (usual := sys.getswitchinterval() > 1e-3): break
        done = True
        """
    )
    variables["thread"].join()
    assert variables["usual"]


def test_a_recording_is_plain_data_and_its_diagnosis_needs_no_clock_and_no_file(script, monkeypatch):
    path = script(f"{START}for x in batches(): learn(model(x).sum())")
    with preserved_state(), diagnose() as watching:
        runpy.run_path(str(path))
    stored = pickle.dumps(watching.diagnosis.recording)
    assert b"_rebuild_" + b"tensor" not in stored  # in two parts, since the recording holds this file's text
    path.unlink(), linecache.clearcache()
    monkeypatch.setattr(clock, "now", None)
    assert Diagnosis(pickle.loads(stored)).report(watching.result.name) == watching.result


def test_nodes_that_another_thread_made_are_not_taken_for_an_earlier_steps(run, spend):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    model = nn.Linear(2, 2)
    for _ in range(6):
        with ThreadPoolExecutor(1) as replica:
            y = replica.submit(torch.tanh, model(torch.ones(2))).result()
        y.grad_fn.register_hook(library)
        y.sum().backward()
    """

    def library(*_):
        spend(1)

    library.__code__ = library.__code__.replace(co_filename="<frozen library>")
    assert "graph kept across steps" not in [f.kind for f in run(source, library=library)[0].findings]


def test_a_step_past_the_limit_still_charges_backward(run, spend, monkeypatch):
    monkeypatch.setattr(inspection, "MOST_EVENTS", 500)
    source = """
    x = torch.ones(200, requires_grad=True)
    for _ in range(4):
        parts = [x[i] for i in range(200)]
        parts[0].grad_fn.register_hook(library)
        sum(parts).backward()
    """

    def library(*_):
        spend(1)

    library.__code__ = library.__code__.replace(co_filename="<frozen library>")
    result, _ = run(source, library=library)
    assert result.lines[0].location.text.startswith("parts = [") and "too long" in result.notes[0]


def test_an_error_keeps_the_report_so_far():
    model = nn.Linear(2, 2)

    def train():
        for step in range(9):
            model(torch.ones(2)).sum().backward()
            1 / (4 - step)

    with pytest.raises(ZeroDivisionError) as raised:
        diagnose(train)
    assert raised.value.diagnosis.steps == 5 and "ZeroDivisionError" in raised.value.__notes__[0]
    with pytest.raises(ZeroDivisionError), diagnose() as watching:
        train()
    assert watching.result.error == "ZeroDivisionError: division by zero"


def test_nothing_is_left_behind_or_kept_alive():
    def machinery():
        hooks = [*map(len, global_hook_tables()), vars(nn.Module)["_compiled_call_impl"]]
        return sys.gettrace(), sys.getswitchinterval(), threading.active_count(), profiler_is_running(), hooks

    before, freed = machinery(), []

    def step(model):
        local = torch.ones(2)
        model(local).sum().backward()
        return weakref.ref(local)

    def train():
        model = nn.Linear(2, 2)
        for _ in range(6):
            freed.append(step(model)() is None)
        return weakref.ref(model)

    gc.disable()
    try:
        with diagnose() as watching:
            model = train()
    finally:
        gc.enable()
    assert machinery() == before and all(freed) and sys._getframe().f_trace is None
    gc.collect()
    assert model() is None and pickle.loads(pickle.dumps(watching.result)) == watching.result


def test_a_sample_of_another_thread_holds_none_of_its_frames():
    class Guard:
        pass

    entered, leave, guards = threading.Event(), threading.Event(), []

    def work():
        guard = Guard()
        guards.append(weakref.ref(guard))
        entered.set(), leave.wait()

    (thread := threading.Thread(target=work)).start()
    entered.wait()
    _, (entries, _) = stack_of_thread(thread.ident)
    leave.set(), thread.join()
    assert work.__code__ in [code for code, *_ in entries] and guards[0]() is None


def test_a_sample_calls_no_audit_hook_while_it_holds_frames():
    """A hook is Python, so it would let the program run on. It cannot be removed, hence the subprocess."""
    program = """
import sys, threading
from labkit.recording.snapshots import stack_of_thread
events = []
sys.addaudithook(lambda event, _: events.append(event))
entries, _ = stack_of_thread(threading.get_ident())[1]
print(events[-1], *(code.co_name for code, *_ in entries))
"""
    assert run_python(program).split() == ["sys._current_frames", "_copy", "stack_of_thread", "<module>"]


def test_bad_input_names_its_cause():
    with pytest.raises(NoTorchWork, match="no torch operator"):
        diagnose(sum, range(9))
    with pytest.raises(TypeError, match="needs a function"):
        diagnose(torch.ones(1))
    with pytest.raises(RuntimeError, match="profiler, which is already running"), torch.profiler.profile():
        diagnose(torch.ones, 1)
    with pytest.raises(RuntimeError, match="already watching"):
        diagnose(diagnose, torch.ones, 1)
    with pytest.raises(RuntimeError, match="after the `with` block"), diagnose() as watching:
        watching.result  # noqa: B018
    assert diagnose(torch.ones, 1).counts.operators == 1


def test_the_programs_own_profiler_goes_first(run):
    source = f"{START}with torch.profiler.profile() as own:\n  for x in batches(): learn(model(x).sum())"
    result, variables = run(source)
    assert sum(event.name == "aten::linear" for event in variables["own"].events()) == 24
    assert result.steps == 12 and "starts torch's profiler itself" in result.notes[0]


def test_recompiles_are_found(run):
    torch.compiler.reset()
    result, _ = run(
        """
        model = nn.Linear(2, 2)
        fast = torch.compile(lambda x, name: model(x) * len(name), backend="eager")
        for step in range(6):
            fast(torch.ones(8, 2), "a" * step).sum().backward()
        """
    )
    (finding,) = [finding for finding in result.findings if finding.kind == "recompiling"]
    assert finding.location.text.startswith("fast(") and "5 times" in finding.evidence


def test_work_in_a_library_goes_to_the_calling_line_and_the_module_path(run):
    pytest.importorskip("transformers")
    result, _ = run(
        """
        from transformers import GPT2Config, GPT2LMHeadModel
        gpt = GPT2LMHeadModel(GPT2Config(n_layer=3, n_embd=64, n_head=2, vocab_size=50))
        ids = torch.randint(50, (8, 64))
        for _ in range(12):
            gpt(ids, labels=ids).loss.backward()
        """
    )
    assert {line.location.place.partition(":")[0] for line in result.lines} == {"train.py"}
    assert ("gpt.transformer.h.*", 3) in [(module.name, module.count) for module in result.modules]
