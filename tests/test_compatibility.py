"""Every name, argument and field that the last release showed keeps working."""

import json
from pathlib import Path

import pytest

from tests.released import interface


def accepts_all_that_it_did(now, then):
    names = [parameter.rstrip("=") for parameter in now]
    positional = [[p.rstrip("=") for p in side if p.startswith("POSITIONAL")] for side in (now, then)]
    return (
        positional[0][: len(positional[1])] == positional[1]
        and all(p in now if p.endswith("=") else p in names for p in then)
        and all(p.endswith("=") or p in then for p in now)
    )


def test_every_name_parameter_field_and_method():
    recorded = json.loads(Path(interface.__file__).with_name("interface.json").read_text())
    assert len(recorded) > 100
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
