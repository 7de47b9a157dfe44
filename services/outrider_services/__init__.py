"""The HTTP gateway, the workers that run the models, the RPC between them, and the command-line tools."""
