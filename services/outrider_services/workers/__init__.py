"""What runs inside a target or draft replica: the model on its own thread, behind an RPC listener."""
