"""What the last release offered. `interface.py` records it, and tests/test_compatibility.py reads it."""
