"""Speculative decoding: the drafters, the controller that budgets their tokens, and verification."""
