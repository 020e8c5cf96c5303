BYTES = "def training_bytes(model):\n    return "
CAUSE = "def cause(tried, capacity, free, allocated, unallocated):\n    "
TOO_LARGE = "if allocated + tried > capacity:\n        return 'too large'\n    "

WRONG = {
    "training-bytes": [
        (BYTES + "sum(3 * w.nbytes for w in model.parameters())", "two averages"),
        (BYTES + "sum(4 * w.numel() for w in model.parameters())", "in bytes"),
        (BYTES + "sum(16 * w.numel() for w in model.parameters())", "not always four bytes"),
        (BYTES + "sum(4 * w.nbytes for w in model.parameters())", "frozen"),
        (BYTES + "sum(4 * w.nbytes for w in model.parameters() if w.requires_grad)", "but stays"),
        (
            BYTES + "sum(w.nbytes * (1 + 3 * w.requires_grad) for m in model for w in m.parameters())",
            "count it once",
        ),
    ],
    "out-of-memory": [
        (CAUSE + "return 'too large' if tried > free else 'fragmentation'", "more unallocated memory"),
        (CAUSE + "return 'fragmentation' if unallocated > 0.1 * capacity else 'too large'", "an empty card"),
        (CAUSE + TOO_LARGE + "return 'fragmentation'", "neither free nor"),
        (
            CAUSE + TOO_LARGE + "return 'fragmentation' if tried <= unallocated else 'other programs'",
            "Add the",
        ),
        (CAUSE + "return 'Too large'", "one of the three"),
    ],
}
