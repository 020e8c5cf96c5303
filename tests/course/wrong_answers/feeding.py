FLIP = "def flip_half(photos):\n    "
WHERE = "\n    return torch.where(chosen, photos.flip(-1), photos)"
BUCKETS = "def buckets(lengths, size):\n    "
SORTED = BUCKETS + "order = sorted(range(len(lengths)), key=lengths.__getitem__)\n    "
CUT = "batches = [order[n : n + size] for n in range(0, len(order), size)]\n    "
SHUFFLED = "return [batches[n] for n in torch.randperm(len(batches))]"

WRONG = {
    "flip-half": [
        (FLIP + "return photos.flip(-1) if torch.rand(()) < 0.5 else photos", "not one for the batch"),
        (FLIP + "return torch.stack([p.flip(-1) if torch.rand(()) < 0.5 else p for p in photos])", "A loop"),
        (
            FLIP + "return torch.where(torch.rand(len(photos), 1, 1, 1) < 0.5, photos.flip(2), photos)",
            "width",
        ),
        (FLIP + "chosen = torch.rand_like(photos) < 0.5" + WHERE, "once for a whole photo"),
        (FLIP + "chosen = torch.arange(len(photos)).view(-1, 1, 1, 1) % 2 == 0" + WHERE, "flipped twice"),
        (
            FLIP + "c = torch.rand(len(photos)) < 0.5\n    photos[c] = photos[c].flip(-1)\n    return photos",
            "make a new one",
        ),
    ],
    "buckets": [
        (SORTED + CUT + "return batches", "Shuffle the list of batches"),
        (BUCKETS + "order = torch.randperm(len(lengths)).tolist()\n    " + CUT + SHUFFLED, "Sort before"),
        (BUCKETS + "order = sorted(lengths)\n    " + CUT + SHUFFLED, "not the lengths"),
        (SORTED + CUT + "batches.pop()\n    " + SHUFFLED, "Keep the last batch"),
        (SORTED + CUT + "return batches[::2] + batches[1::2]", "a new order"),
        (SORTED + "batches = [[n] for n in order]\n    " + SHUFFLED, "must have `size` texts"),
    ],
}
