"""`footprint`: the tensor memory of one call, counted by the allocator.

`inventory` lists the memory that exists before the call, `recording` runs the call under the profiler,
`account` adds up the record, `counting` is the instrument, and `result` holds the answer.
"""

from labkit.memory.counting import NoMemory, footprint
from labkit.memory.result import Block, Footprint, MemoryEvent

__all__ = ["Block", "Footprint", "MemoryEvent", "NoMemory", "footprint"]
