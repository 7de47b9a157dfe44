"""The draft model in another process: `client.py` is the target's end, and `server.py` the draft's."""
