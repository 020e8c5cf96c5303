"""What a run did, as plain data. Importing this package does not import torch.

trace          `Trace`, and the two ways to get one: `read_trace` and `trace_of`
trace_events   what each of the profiler's events is, and the builder that sorts them
trace_files    the events of a file, and why a file cannot be read
flops          an operator's arithmetic, from the shapes that the profiler recorded
"""
