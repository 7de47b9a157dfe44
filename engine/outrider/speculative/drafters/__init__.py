"""Sources of guesses. Nothing outside this package knows one from another."""
