"""Erases users' text from stored state, when an operator purges a tenant and when its retention ends."""
