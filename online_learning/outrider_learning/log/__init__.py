"""The query log: from the targets to the trainer."""
