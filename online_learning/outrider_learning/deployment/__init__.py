"""What stored state knows of itself: whose it is, where it lies, how long it is kept, and what has been purged."""
