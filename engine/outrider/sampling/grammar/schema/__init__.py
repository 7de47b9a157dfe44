"""Rewrites JSON schemas, as people and libraries write them, in the keywords that llguidance has.

A rewritten schema may allow fewer values than its source, as when it fixes an order. It allows no value that the
source's author meant to forbid.
"""
