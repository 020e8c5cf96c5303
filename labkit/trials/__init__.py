"""One run of a program, in a process of its own that can harm nothing.

order      what that process is asked to do, and what it answers
launching  starts it, waits for it, and ends all that it has started
child      runs the program there, and tells a `Task` when torch has been imported
sandbox    what it may not do: change a file, run a command, use the network, or signal another process
landlock   the same limits once more, from Linux itself, for code that Python cannot see

Only `launching` imports torch, since the program must be the first to do that in its process.
"""
