"""What every instrument needs in order to run the user's code, written once.

Running it:
- `call`: a callable with its arguments, fresh copies of them, and whether it changed them
- `repeats`: runs a call many times from the same state, and leaves that state as it was
- `interrupts`: holds Ctrl-C and Stop back until it is safe to act on them
- `clock`: the timing loop
- `schedulers`: says in one sentence that the call's learning-rate scheduler has ended

Its state:
- `reach`: finds everything that a call can reach
- `objects`: says of each such object whether its state can be put back
- `snapshot`: captures that, and puts it back
- `threads`: what other threads may change, which is never put back
- `file_guard`: keeps the user's existing files as they are
- `settings`: the thread count, grad mode and other switches of the process

Its values:
- `trees`: tensors inside nested containers
- `values`: copies, and whether two values are identical
- `agreement`: whether two values are close enough
- `gradients`: a backward pass that leaves every `.grad` alone

Where it runs:
- `frames` and `lines`: which line is the user's, and following those lines as they run
- `installed`: which files belong to installed packages
- `imports`: acting on a module once the program has imported it
- `devices`: one class for each kind of device
- `limits`: the cores and memory that a container allows

`results` holds what the instruments' results have in common.
"""
