"""Lark rules for a tool's arguments in a syntax other than JSON, which is all that llguidance compiles by itself."""
