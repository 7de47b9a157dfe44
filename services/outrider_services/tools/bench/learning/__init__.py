"""`outrider bench --learn`: how much faster a server gets from its own traffic, and what learning costs it."""
