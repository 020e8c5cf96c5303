"""Functions that write a file from C++ or Rust, where Python's `open` never sees it.

Nothing is imported here. Each entry is an attribute of a module, with the position and keyword of the
argument that holds the path.
"""

from __future__ import annotations

from typing import NamedTuple


class Writer(NamedTuple):
    attribute: str
    position: int
    keyword: str
    has_a_mode: bool = False  # after the path. With "r", its default, it only reads
    only_reads: bool = False  # it must find what the others have written


NATIVE_WRITERS = {
    "torch": [
        Writer("_C.PyTorchFileWriter.__init__", 1, "file_name"),  # torch.save and torch.export.save
        Writer("_C.ScriptModule.save", 1, "filename"),  # torch.jit.save
        Writer("_C.ScriptFunction.save", 1, "filename"),
        Writer("_C.import_ir_module", 1, "filename", only_reads=True),  # torch.jit.load
    ],
    "safetensors": [
        Writer("serialize_file", 1, "filename"),
        Writer("safe_open", 0, "filename", only_reads=True),
    ],
    "tokenizers": [Writer("Tokenizer.save", 1, "path")],
    "h5py": [Writer("File.__init__", 1, "name", has_a_mode=True)],
    "cv2": [Writer("imwrite", 0, "filename"), Writer("imread", 0, "filename", only_reads=True)],
    "sqlite3": [Writer("connect", 0, "database")],
}
