"""Follows the cells of a lesson as they run, so that the course says nothing false after an edit.

statements   what each statement of a cell assigns, overwrites and reads
shipped      the lesson as labkit ships it, and how a cell that runs differs from that
origins      what each variable rests on: edits, a busy machine, or a cell that did not finish
watcher      the hooks around each cell, and what they tell the learner
current      what the rest of the kit may ask of the running cell
claims       the asserts of folded cells, which are about the shipped code only
quotes       keeps sentences from quoting code that did not run
"""
