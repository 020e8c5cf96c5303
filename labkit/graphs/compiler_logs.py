"""Turning what Dynamo and Inductor print into breaks, guards, recompiles and kernels."""

import re
from dataclasses import dataclass

from labkit.core.frames import Location, locate
from labkit.graphs.dag import innermost

# Guards on the state of the interpreter, which every graph has whatever the code does.
_AMBIENT = {"DEFAULT_DEVICE", "GLOBAL_STATE", "TORCH_FUNCTION_MODE_STACK"}
_GUARD_LINE = re.compile(r"^[| ]*\+- ([A-Z_]+): (.*)$", re.MULTILINE)
_KERNEL = re.compile(r"^(\w+) = async_compile\.(\w+)\(.*?'''\n?(.*?)'''", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class GraphBreak:
    """A place where Dynamo stopped capturing. `message` is its whole report."""

    reason: str
    location: Location
    explanation: str = ""
    hints: tuple[str, ...] = ()
    message: str = ""

    def __repr__(self) -> str:
        return f"{self.location.place}: {self.reason}: {self.location.text}"


@dataclass(frozen=True)
class Guard:
    """A condition that is checked before each use of graph number `graph`, counted from 0."""

    kind: str
    text: str
    graph: int

    @property
    def on_arguments(self) -> bool:
        """Whether it checks a tensor, a size or a value that was passed in, rather than the surroundings."""
        about_values = self.kind in {"TENSOR_MATCH", "EQUALS_MATCH", "CONSTANT_MATCH", "NONE_MATCH"}
        about_values |= self.kind in {"TRUE_MATCH", "FALSE_MATCH", "LENGTH_CHECK"} or ".size()" in self.text
        return about_values and "L['" in self.text and "._" not in self.text

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


@dataclass(frozen=True)
class Recompile:
    """Call number `call` (`args` is 0, `then[0]` is 1) failed the guards of every earlier graph."""

    call: int
    function: str
    location: Location
    reasons: tuple[str, ...]

    @property
    def reason(self) -> str:
        return "; ".join(self.reasons)

    def __str__(self) -> str:
        return f"call {self.call} recompiled {self.function}: {self.reason}"


class GeneratedKernel(str):
    """The source of one generated kernel: a string, with its `name`, `language` and `phase`."""

    name: str
    language: str
    phase: str

    @property
    def source(self) -> str:
        return str(self)


def function_name(name: str) -> str:
    """`torch_dynamo_resume_in_f_at_12` as `f, after line 12`."""
    resumed = re.fullmatch(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_(\d+))+", name)
    return f"{resumed[1]}, after line {resumed[2]}" if resumed else name


def parse_break(message: str, stack: list[tuple[str, int]]) -> GraphBreak | None:
    location = innermost(stack)
    # The kind of break is the line above the first explanation. Later ones are its consequences.
    found = re.search(r"^(?:Graph Break Reason: )?(.+)\n\s+Explanation: (.*)", message, re.MULTILINE)
    found = found or re.search(r"Graph Break Reason: (.+)()", message)
    if location is None or found is None:
        return None
    first_report = message[found.end() :].split("Developer debug context")[0]
    hints = tuple(re.findall(r"^\s+Hint: (.+)", first_report, re.MULTILINE))
    return GraphBreak(found[1].strip(), location, found[2].strip(), hints, message)


def _without_comment(text: str) -> str:
    return re.split(r"\s+# ", text)[0].strip()


def parse_guards(tree: str, graph: int) -> list[Guard]:
    guards = []
    for kind, text in _GUARD_LINE.findall(tree):
        text = re.sub(r"DispatchKeySet\((\w+)[^)]*\)", r"\1", _without_comment(text))
        guards.append(Guard(kind, text.replace(" device=None,", ""), graph))
    return sorted(dict.fromkeys(guards), key=lambda guard: (not guard.on_arguments, guard.kind in _AMBIENT))


def parse_recompile(message: str, call: int) -> Recompile | None:
    found = re.match(r"Recompiling function (\S+) in (.+):(\d+)", message)
    if found is None:
        return None
    failures = re.findall(r"^\s*- \d+/\d+: (.+)", message, re.MULTILINE)
    reasons = tuple(dict.fromkeys(map(_without_comment, failures)))
    return Recompile(call, function_name(found[1]), locate(found[2], int(found[3])), reasons)


def phase_of(output_code: str) -> str:
    return "backward" if re.search(r"^# AOT ID: .*backward", output_code, re.MULTILINE) else "forward"


def parse_kernels(output_code: str) -> list[GeneratedKernel]:
    kernels = []
    for name, builder, source in _KERNEL.findall(output_code):
        kernel = GeneratedKernel(source.strip("\n"))
        kernel.name, kernel.phase = name, phase_of(output_code)
        kernel.language = "cpp" if builder.startswith("cpp") else builder
        kernels.append(kernel)
    return kernels


def library_calls(output_code: str) -> list[str]:
    """The operators that the generated code hands to a library, such as `mm` or `convolution`."""
    code = re.sub(r"'''.*?'''|#[^\n]*", "", output_code, flags=re.DOTALL)
    return re.findall(r"(?:extern_kernels|torch\.ops\.\w+)\.(\w+)[.\w]*\(", code)
