"""The query log, which carries finished requests from the targets to the trainer through SQLite or Kafka."""
