"""Every released name, argument and field keeps working."""

import json
import pickle
from importlib import import_module
from pathlib import Path

import pytest
import torch

from labkit import moved
from tests.released import RELEASES, interface, released_notebooks

each_release = pytest.mark.parametrize("release", RELEASES)


def accepts_all_that_it_did(now, then):
    names = [parameter.rstrip("=") for parameter in now]
    positional = [[p.rstrip("=") for p in side if p.startswith("POSITIONAL")] for side in (now, then)]
    return (
        positional[0][: len(positional[1])] == positional[1]
        and all(p in now if p.endswith("=") else p in names for p in then)
        and all(p.endswith("=") or p in then for p in now)
    )


@each_release
def test_every_name_that_its_notebooks_import(release):
    names = {name for book in released_notebooks(release).values() for name in interface.imported_by(book)}
    assert len(names) > 80 and all(interface.find(name) is not None for name in names)


@each_release
def test_every_parameter_field_and_method(release):
    recorded = json.loads((Path(interface.__file__).with_name(f"{release}.json")).read_text())
    broken = []
    for name, members in recorded.items():
        now = interface.shape(interface.find(name))
        broken += [
            (name, member)
            for member, parameters in members.items()
            if member not in now or not accepts_all_that_it_did(now[member], parameters)
        ]
    assert broken == []


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        (["POSITIONAL_OR_KEYWORD a", "POSITIONAL_OR_KEYWORD b=", "KEYWORD_ONLY c="], True),
        (["POSITIONAL_OR_KEYWORD a", "POSITIONAL_OR_KEYWORD b"], False),
        (["POSITIONAL_ONLY a", "POSITIONAL_OR_KEYWORD b="], False),
        (["POSITIONAL_OR_KEYWORD a", "POSITIONAL_OR_KEYWORD b=", "KEYWORD_ONLY c"], False),
    ],
)
def test_the_rule_itself(now, fits):
    assert accepts_all_that_it_did(now, ["POSITIONAL_OR_KEYWORD a", "POSITIONAL_OR_KEYWORD b="]) == fits


@pytest.mark.parametrize("old", moved.HOMES)
def test_a_moved_module_has_the_names_of_its_new_homes(old):
    module = import_module(f"labkit.{old}")
    for home in map(import_module, (f"labkit.{name}" for name in moved.HOMES[old])):
        own = [
            name for name, value in vars(home).items() if getattr(value, "__module__", "") == home.__name__
        ]
        assert all(getattr(module, name) is getattr(home, name) for name in own if name[0] != "_")


def test_old_spellings_still_work():
    from labkit.state import preserved_modules
    from labkit.timing.agreement import ResultsDiffer, difference
    from labkit.trees import clone_tree

    x = torch.ones(2)
    with preserved_modules(x):
        assert difference(clone_tree(x), x.add_(1))
    assert x.tolist() == [1, 1] and issubclass(ResultsDiffer, ValueError)
    assert pickle.loads(b"clabkit.source\nLocation\n.")("a.py", 1, "").place == "a.py:1"
