"""The state that all replicas share: draft versions, training jobs and the trainer's lease."""
