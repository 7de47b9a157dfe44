"""The draft model in another process: `drafter.py` is the target's end, and `service.py` the draft's."""
