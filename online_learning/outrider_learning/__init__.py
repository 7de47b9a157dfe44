"""Online learning: the query log, the replay buffer, the trainer and the registry of drafts. All of it is internal."""
