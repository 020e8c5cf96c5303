import logging


class Witness(logging.Filterer):
    """Keeps what a call tells it while all else is put back, since instruments leave logging alone."""

    def __init__(self):
        super().__init__()
        self.notes = []

    def note(self, value):
        self.notes.append(value)
