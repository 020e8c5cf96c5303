"""Makes .venv with the Python that runs this, after checking that torch has a wheel for it.

It must run on any Python 3, since its job is to tell an old one what to do.
"""

import os
import platform
import shutil
import subprocess
import sys

OLDEST, NEWEST = (3, 11), (3, 14)  # for which the pinned torch has wheels
CONDA = "Try the conda route in the README."


def obstacle(version: tuple, system: str, machine: str) -> str:
    if (system, machine) == ("Darwin", "x86_64"):
        return "torch has no pip wheel for an Intel Mac, or for an Intel build of Python. " + CONDA
    if not OLDEST <= version <= NEWEST:
        return (
            f"labkit needs Python 3.{OLDEST[1]} to 3.{NEWEST[1]}, and this is {version[0]}.{version[1]}. "
            "Name another: make lab PYTHON=python3.12"
        )
    return ""


def version_in(folder: str) -> tuple:
    """That of the environment's Python, or () if it has none that starts."""
    try:
        said = subprocess.check_output(
            [folder + "/bin/python", "-c", "import sys; print(*sys.version_info[:2])"]
        )
    except (OSError, subprocess.CalledProcessError):
        return ()
    return tuple(map(int, said.split()))


def main(is_chosen: bool) -> None:
    """An environment that works is kept, unless the user has chosen another Python."""
    ours, present = tuple(sys.version_info[:2]), version_in(".venv")
    if present and OLDEST <= present <= NEWEST and (present == ours or not is_chosen):
        return
    why = obstacle(ours, platform.system(), platform.machine())
    if why:
        sys.exit(why)
    if os.path.exists(".venv/pyvenv.cfg"):
        print("Making .venv again, with Python " + platform.python_version() + ".")
        shutil.rmtree(".venv")
    subprocess.check_call([sys.executable, "-m", "venv", ".venv"])
    if platform.system() == "Linux" and not shutil.which("nvidia-smi"):
        print(
            "This machine has no NVIDIA driver, yet pip's torch for Linux brings about 3 GB of CUDA "
            "libraries. To avoid them, press Ctrl-C and use the conda route in the README."
        )


if __name__ == "__main__":
    main("--chosen" in sys.argv)
