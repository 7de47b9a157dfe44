"""The admin routes: drafts, training jobs, purges, and the switches for learning and speculation."""
