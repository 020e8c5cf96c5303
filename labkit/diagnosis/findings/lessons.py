"""The lesson that teaches each finding. One that is not listed points to no lesson.

A key is a finding's kind, or a narrower topic where the cases of one kind are taught in different places.
tests/diagnosis/test_lessons.py looks for each in its lesson's text.
"""

LESSONS = {
    "attention by hand": "03",
    "busy thread": "01",
    "communication": "11",
    "copies to or from the GPU": "02",
    "copying": "04",
    "costly line": "12",
    "debugging switch": "07",
    "float64": "10",
    "forced clean-up": "01",
    "graph that no backward uses": "02",
    "graphs kept alive": "13",
    "growing memory": "13",
    "half precision": "11",
    "indexing in a loop": "13",
    "launch-bound": "04",
    "loop over elements": "10",
    "needless recomputation": "11",
    "optimizer loop": "11",
    "oversized temporary": "08",
    "padding": "14",
    "prefix computed again": "17",
    "recompiling": "09",
    "repeated constant work": "13",
    "slow data loading": "14",
    "time outside operators": "01",
    "tiny batches": "10",
    "too many threads": "04",
    "unfused pointwise operators": "08",
    "unused gradients": "02",
    "waiting for the GPU": "04",
}


def lesson_on(topic: str) -> str:
    """Its number, or "" if no lesson teaches it."""
    return LESSONS.get(topic, "")
