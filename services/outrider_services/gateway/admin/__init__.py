"""The admin routes for learning, and the commands that call them."""
