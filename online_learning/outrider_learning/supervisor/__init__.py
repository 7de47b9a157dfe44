"""The trainer's supervisor, which fills the replay buffer and schedules jobs. It never imports torch."""
