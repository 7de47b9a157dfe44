"""The torch back end: the reference for the others, and what runs where they cannot."""
