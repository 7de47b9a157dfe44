"""The tokens that a mixture of experts is profiled on. A pass costs more the more different experts they choose."""

import random
from collections.abc import Callable, Sequence

from outrider.models.config import ModelConfig

_NUM_TOKENS = 512
# A small pass takes the first words, as a draft takes one reply's. A large one mixes subjects, as a batch does.
_TEXT = """\
The short answer is that bread rises because yeast turns sugar into gas, and the dough traps it. If the kitchen is cold,
give it another hour before you bake. Thank you for your message; I have moved our meeting to Thursday at 3 pm, and
attached the revised budget for the second quarter. Here is a function that counts the words in a file:

```python
def count_words(path: str) -> dict[str, int]:
    counts = {}
    for word in open(path).read().lower().split():
        counts[word] = counts.get(word, 0) + 1
    return counts
```

To solve 3x + 7 = 22, subtract 7 from both sides and divide by 3, so x = 5. The train left the station just after
midnight, and Maria watched the lights of the harbour disappear behind the hills. "We should have called first," she
said. {"name": "get_weather", "arguments": {"city": "Lisbon", "unit": "celsius"}} The main causes of inflation are:
1. **Demand** that grows faster than supply. 2. **Costs**, such as wages and energy. Vaccines teach the immune system to
recognise a virus without causing the disease. La biblioteca abre a las nueve y cierra los domingos. SELECT name,
COUNT(*) FROM orders GROUP BY name ORDER BY 2 DESC; 今天天气很好。我们去公园散步吧。 The tenant must give thirty days'
notice in writing, unless both parties agree otherwise. Rome grew from a small town into an empire that reached from
Britain to Egypt. Wait, let me check that again: the error says that the connection was refused, so the server is
probably not running. Would you like me to explain any of these steps in more detail?
"""


def choose_profile_tokens(config: ModelConfig, encode: Callable[[str], Sequence[int]] | None) -> Sequence[int]:
    """A dense model takes as long for any token. A draft replica has no tokenizer, so it draws common ids."""
    if not any(layer.moe for layer in config.layers):
        return (0,)
    if encode and (tokens := [token for token in encode(_TEXT) if token < config.vocab_size]):
        return tokens
    return random.Random(0).choices(range(config.vocab_size // 8 + 1), k=_NUM_TOKENS)
