"""From logits to tokens: the sampler, the rules that accept draft tokens, and grammars."""
