"""Chat templates that spell tools and reasoning as real ones do, and refuse what those refuse."""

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
# As Mistral-Nemo's: ids have nine characters, and the turns that are neither calls nor results alternate.
NEMO = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% endfor %}{{ bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% macro id(text) %}{{ text if text | length == 9 else raise_exception('ids have 9 characters') }}{% endmacro %}"
    "{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{{ dict(c.function, id=id(c.id)) | tojson }}{% endfor %}]{{ eos_token }}"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ id(m.tool_call_id) }} {{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% else %}[INST]{{ m.content }}[/INST]{% endif %}"
    "{% endfor %}"
)
# As SmolLM3's: it takes tools, and writes nothing of a message but its content.
SMOLLM3 = (
    "{% if tools %}{{ tools | tojson }} Use <tool_call>.{% endif %}"
    "{% for m in messages %}[{{ 'user' if m.role == 'tool' else m.role }}]{{ m.content }}{% endfor %}[assistant]"
)
# As Hermes 3's: it adds up strings, and takes a type that it does not know for a list of types.
HERMES_3 = (
    "{% macro spell(kind) %}{% if kind in ('string', 'number', 'integer', 'boolean', 'array', 'object') %}{{ kind }}"
    "{% else %}{% for part in kind %}{{ spell(part) }}{% endfor %}{% endif %}{% endmacro %}"
    "{% for t in tools %}{{ t.function.name + ': ' + t.function.description }}"
    "{% for name, field in t.function.parameters.properties | items %}{{ spell(field.type) }}{% endfor %}"
    "{{ t.function.parameters | tojson }}{% endfor %}Use <tool_call>.{% for m in messages %}{{ m.content }}{% endfor %}"
)
