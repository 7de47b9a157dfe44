"""What learning stores: checkpoints, hidden states and the replay buffer."""
