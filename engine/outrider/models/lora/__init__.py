"""LoRA adapters in PEFT's format: finding, checking and loading them, and the decoder that applies them."""
