"""A diagnosis of the files that `torch.profiler` wrote.

paths      which paths are traces, which are other data, and which is a program. It needs no torch
reporting  puts the result together
costs      the time of lines and operators, and the counts of a step
timeline   the lanes of a trace
ranks      which rank the others wait for
"""
