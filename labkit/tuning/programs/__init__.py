"""`labkit tune SCRIPT` and `labkit compare OLD NEW`: whole programs, each run in a process of its own.

In this process:
instrument  `tune_program` and `compare_programs`
bench       runs the program with and without edits, and races the two
judging     whether an edited program does the same as the plain one
search      which edits to try together, and which to keep
result      the answers

In a trial's process:
scouting    the first run, under `diagnose`
stopwatch   counts and times the steps
witness     notes the data, losses, gradients and updates, as `evidence`
surveying   also finds what the program is made of, and asks each remedy for its edits
source      the program's files, and the places in them where a remedy can make an edit
"""
