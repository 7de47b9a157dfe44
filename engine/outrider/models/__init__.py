"""What a model is: its config, its weights, and one decoder that is written against an interface of operations."""
