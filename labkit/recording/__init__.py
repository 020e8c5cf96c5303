"""From a running program, or a profiler's trace, to a `Recording`: plain data that is interpreted later.

Time comes from samples of whole stacks, which cost little and leave the program's code alone. A few steps are
also inspected, with a trace function and the profiler, to learn which operators each line runs.

data         `Recording` and its parts
frames       a stack as plain data, and whose code each function is
sources      questions to the source code that a recording holds, such as which loop a line is in
seconds      a Counter of times

trace        `Trace`, what the profiler saw, and the two ways to get one: `read_trace` and `trace_of`
trace_events what each of the profiler's events is, and the builder that sorts them
trace_files  the events of a file, and why a file cannot be read
flops        an operator's arithmetic, from the shapes in a trace

session      starts and ends the recording, and hears of model calls, backward passes and optimizer steps
snapshots    copies a stack safely, even another thread's
stacks       turns such a copy into plain data
names        the path of each module
sampling     the thread that takes the samples
workers      the same inside the processes that the program starts
steps        counts the steps
limit        decides where `--steps` ends the program
calls        what the model was given in its first calls
following    the trace function
inspector    decides which steps to inspect
inspection   one inspected stretch of the program
reading      turns the profiler's record of that stretch into plain data
holdings     what the program's variables hold, from step to step
roofs        this machine's limits, measured briefly once the program has ended
"""
