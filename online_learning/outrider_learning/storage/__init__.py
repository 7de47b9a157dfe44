"""The replay buffer, the stored hidden states, and file access to a checkpoint store."""
