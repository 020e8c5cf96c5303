RATE = "def most_tokens_a_second(bandwidth, weight_bytes, cache_bytes, length, batch):\n    return "
KEEP = "def keep(guesses, choices):\n    "
RIGHT = KEEP + "right = ([g == c for g, c in zip(guesses, choices)] + [False]).index(False)\n    "

WRONG = {
    "token-rate": [
        (RATE + "weight_bytes / bandwidth", "Divide the bytes a second"),
        (RATE + "batch * bandwidth / weight_bytes", "also reads `cache_bytes`"),
        (RATE + "bandwidth / (weight_bytes + batch * length * cache_bytes)", "makes `batch` tokens"),
        (RATE + "batch * bandwidth / (weight_bytes + length * cache_bytes)", "a cache of its own"),
    ],
    "speculate": [
        (KEEP + "return choices", "rests on it"),
        (KEEP + "return [c for g, c in zip(guesses, choices) if g == c]", "Stop there"),
        (RIGHT + "return guesses[:right]", "needs no guess"),
        (RIGHT + "return guesses[: right + 1]", "in place of the wrong one"),
        (RIGHT + "return choices[: min(right + 1, len(guesses))]", "comes free"),
        (RIGHT + "return choices[: right + 1] if guesses else []", "With no guesses"),
    ],
}
