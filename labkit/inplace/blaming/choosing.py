"""Which of the `cures` are worth a proof, by what the run showed of the program's variables.

A write can go to new memory if nothing but its own variable reads the result. Otherwise the operator that
saves the tensor is given a copy. This covers paths that a proof does not take, and a proof covers the rest.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence

from labkit.core.installed import is_installed
from labkit.edits.documents import Document
from labkit.inplace.blaming import cures
from labkit.inplace.blaming.clues import Case, Clues
from labkit.inplace.blaming.cures import Cure, Place
from labkit.inplace.blaming.scenes import Scene
from labkit.inplace.blaming.sites import Instruction

Load = Callable[[str], Document | None]


def _uses_a_gradient(place: Place) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == "grad" for node in ast.walk(place.statement))


def _hands_on_a_result(place: Place) -> bool:
    """A hook that returns nothing acts only through its write."""
    around = place.document.ancestors(place.node or place.statement)
    function = next((node for node in around if isinstance(node, ast.FunctionDef | ast.Lambda)), None)
    if not isinstance(function, ast.FunctionDef):
        return function is not None
    return any(isinstance(last, ast.Return) and last.value for last in (place.statement, function.body[-1]))


def _may_go_to_new_memory(place: Place, clues: Clues) -> bool:
    if clues.route == "uncounted" or any(scene.shared or not scene.recorded for scene in clues.scenes):
        return False
    code = clues.scenes[0].instruction[0]
    # A function that writes to its argument may be called elsewhere for that very effect.
    if not clues.all_writes_seen and clues.scenes[0].names & set(code.co_varnames[: code.co_argcount]):
        return False
    return clues.route != "gradient" or _hands_on_a_result(place)


def _at_the_write(place: Place, save: Place | None, scenes: Sequence[Scene]) -> Iterator[Cure | None]:
    scene, code = scenes[0], scenes[0].instruction[0]
    read_later = frozenset[str]().union(*(scene.read_later for scene in scenes))
    one_dtype = all(scene.one_dtype for scene in scenes)
    if place.call and not place.is_alone and not read_later:  # only the call's result is used
        yield cures.layer_switched_off(place, scene.layers)
        yield cures.function_switched_off(place)
        yield cures.without_underscore(place) if one_dtype else None
        yield None if save and save.node is place.node else cures.clone_of_the_argument(place, scene.names)
    is_local = code.co_name == "<module>" or place.variable in code.co_varnames + code.co_cellvars
    if is_local and place.variable in scene.names and read_later <= {place.variable}:
        if one_dtype:
            yield cures.plain_assignment(place) or cures.without_out(place)
            yield cures.without_underscore(place) if place.is_alone else None
        yield None if save and save.statement is place.statement else cures.clone_before(place)


def _place(instruction: Instruction | None, load: Load) -> Place | None:
    """None for a library's code, or if the source has changed since it ran."""
    if instruction is None or is_installed(instruction[0].co_filename):
        return None
    document = load(instruction[0].co_filename)
    if document is None or document.index_of(instruction[0]) is None:
        return None
    statement = document.statement_at(*instruction)
    return Place(document, statement, document.node_at(*instruction)) if statement else None


def _cures(kind: str, clues: Clues, load: Load) -> Iterator[Cure | None]:
    scene = clues.scenes[0] if clues.scenes else None
    write, save = _place(scene.instruction if scene else None, load), _place(clues.saved_by, load)
    if entered := _place(clues.entered_by, load):
        yield cures.no_grad_for_inference_mode(entered)
    if write and _uses_a_gradient(write):  # an optimizer's step, written by hand
        yield cures.under_no_grad(write) if kind == "leaf" else None
        return
    if clues.route in ("replay", "rebound", "unrecorded"):
        return
    if save and clues.to_a_slice:  # the piece that is read is cheaper to clone than the whole
        yield cures.clone_of_the_operand(save, clues.operands, slices_only=True)
    if write and _may_go_to_new_memory(write, clues):
        yield from _at_the_write(write, save, clues.scenes)
    cure = None
    if save and clues.operands:
        cure = cures.clone_of_the_operand(save, clues.operands)
    elif save and write and scene and clues.saved_by and clues.saved_by[0] is scene.instruction[0]:
        cure = cures.clone_of_the_result(save, scene.names, write.statement.lineno)
    if cure and any(scene.shared for scene in clues.scenes):
        cure = cure._replace(what=f"{cure.what}, because other code may rely on the write")
    yield cure


def cures_for(case: Case, load: Load) -> list[Cure]:
    """The best first."""
    return list(filter(None, _cures(case.finding.kind, case.clues, load))) if case.clues else []
