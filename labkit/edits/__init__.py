"""One edit, one proof. `blame`, `advise` and `tune` offer text only after it has run and passed this check.

documents    a file or a cell, and the way from running bytecode back to its syntax
splicing     an `Edit`, the text that some edits make of a document, and their diff
statements   edits that insert, remove or indent whole statements
arguments    edits to the arguments of a call
settings     the settings that `diagnose` advises and `tune` applies
flow         whether a value may reach a backward pass, going by the source
patches      edits to files on disk: their diff for `patch`, and writing them
running      edited functions in place of the user's, and lines as if pasted into the user's function
conditions   the other mode, layout and dtypes under which an edit must hold too
proof        what a run computed, tensor by tensor, and how far two runs are apart
numerical    whether backward's gradient is the derivative of the forward pass
"""
