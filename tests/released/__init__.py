"""The notebooks of each release, byte for byte. They are zipped so that no tool reformats them."""

from pathlib import Path
from zipfile import ZipFile

import nbformat

RELEASES = sorted(path.stem for path in Path(__file__).parent.glob("*.zip"))


def released_files(release="138c25f"):
    with ZipFile(Path(__file__).with_name(f"{release}.zip")) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def released_notebooks(release="138c25f"):
    return {name: nbformat.reads(content.decode(), 4) for name, content in released_files(release).items()}
