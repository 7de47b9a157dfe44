"""Chat templates that spell tools and reasoning as Qwen3's and Llama 3's do, in the tiny model's control tokens."""

HERMES = (
    "{% if tools %}<|start|>system\n<tools>{% for t in tools %}{{ t | tojson }}{% endfor %}</tools><|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|end|>{% endfor %}"
    "<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% elif begin_thinking %}<think>{% endif %}"
)
LLAMA = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ 'ipython' if m.role == 'tool' else m.role }}\n"
    "{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
    "{{ m.tool_calls[0].function.arguments | tojson }}{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}"
    "<|start|>assistant\n"
)
UNKNOWN = "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{{ messages[-1].content }}"
