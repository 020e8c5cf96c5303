"""`footprint`: the tensor memory of one call, counted by the allocator.

`inventory` lists the memory that exists before the call, `recording` runs the call under the profiler,
`account` adds up the record, `counting` is the instrument, and `result` holds the answer.
`forecasting` makes such a record from fake tensors, and `fitting` searches it for the largest batch.
"""

from labkit.memory.counting import NoMemory, footprint
from labkit.memory.fitting import largest_batch
from labkit.memory.forecasting import CannotForecast, forecast
from labkit.memory.result import Block, Footprint, MemoryEvent

__all__ = [
    "Block",
    "CannotForecast",
    "Footprint",
    "MemoryEvent",
    "NoMemory",
    "footprint",
    "forecast",
    "largest_batch",
]
