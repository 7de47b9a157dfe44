"""What runs inside a target or draft replica: logging requests, and swapping in promoted drafts."""
