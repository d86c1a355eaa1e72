"""The guarded step: micro-batches, recovery from faults, and the one reduction between ranks."""
