"""The deployment's record: who owns the stored state, where it is, how long it is kept, and what was purged."""
