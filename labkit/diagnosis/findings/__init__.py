"""The rules that turn costs into findings.

Each rule claims some costs, and a cost is claimed once, so the shares of the findings never overlap. The
last rule takes whatever is left and is not the model's own arithmetic.

ranking     runs the rules in their order, and ranks what they find
case        the costs that are still unclaimed, and what a rule may ask about the run
frameworks  evaluation, saving, logging and collation inside a Trainer or Lightning
threads     another thread that holds the loop up
switches    one line that slows down all the others: anomaly mode, recompiles, threads, a dtype
waste       work that need not be done: constants, oversized temporaries, unused gradients, evaluation
needless    work that the model is given and need not do: padding, a prefix, recomputation, a graph
slowing     steps that get slower as the run goes on
overhead    too many small operators: loops, tiny batches, chains of pointwise operators
remainder   any other costly line, with a name and a fix from `hints`
growth      variables that hold more after each step, and a process that grows
lessons     the lesson that teaches each finding
"""
