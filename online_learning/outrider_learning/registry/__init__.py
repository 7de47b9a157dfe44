"""The state that all replicas share: draft versions, their checkpoints, training jobs and the trainer's lease."""
