import json

import pytest
import torch

from labkit import units
from labkit.core import frames
from labkit.core.installed import is_installed
from labkit.workloads import residual


def test_the_location_skips_torch_and_labkit():
    found = []
    layer = torch.nn.Identity()
    layer.forward = frames.user_location
    found.append(layer())
    assert found[0].text == "found.append(layer())" and found[0].place.startswith("test_frames.py:")


def test_workloads_and_other_packages_are_the_users_code():
    modules = torch, json, frames, residual, pytest
    assert [frames.is_library(module.__file__) for module in modules] == [True, True, True, False, False]


def test_cells_have_short_names():
    assert frames.Location("<ipython-input-7-abc>", 2, "").place == "cell 7, line 2"
    assert frames.Location("/any/ipykernel_12/345.py", 2, "x").place == "cell, line 2"


def test_units():
    assert list(map(units.format_seconds, (0.99999, 1.234e-4, 5e-8))) == ["1.00 s", "123 µs", "50.0 ns"]
    assert list(map(units.format_bytes, (0, 1536, 2**26))) == ["0 B", "1.50 KiB", "64 MiB"]
    assert list(map(units.format_ratio, (1, 731.4))) == ["1.00×", "731×"]


def test_what_pip_put_into_a_folder_is_installed_and_the_users_files_beside_it_are_not(tmp_path):
    (tmp_path / "pillow-1.0.dist-info").mkdir()
    (tmp_path / "pillow-1.0.dist-info/RECORD").write_text("PIL/Image.py,sha256=x,1\nsix.py,sha256=x,1\n")
    names = ["PIL/deep/Image.py", "six.py", "train.py", "models/PIL.py"]
    assert [is_installed(str(tmp_path / name)) for name in names] == [True, True, False, False]
