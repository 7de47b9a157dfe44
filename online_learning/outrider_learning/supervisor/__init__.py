"""The trainer: a light supervisor, and a process for each job that alone imports torch."""
