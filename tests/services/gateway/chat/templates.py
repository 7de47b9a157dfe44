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
# As gpt-oss's: one call in a message, with either text or thinking, and a result is named after the latest call.
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}"
    "{% for t in tools or [] %} {{ t.function.name + ': ' + t.function.description }}"
    "{% for p in (t.function.parameters.properties or {}).values() if p.enum and 'default' in p %}"
    "{{ ' =' + p.default }}{% endfor %}{% endfor %}<|end|>{% set latest = namespace() %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set latest.name = f.name %}"
    "{% if m.content and m.thinking %}{{ raise_exception('either text or thinking') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
    "<|call|>{% elif m.role == 'tool' %}<|start|>functions.{{ latest.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# As Qwen3.5's: arguments must be an object, and the prompt opens the reasoning.
XML = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
    "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>{% endfor %}"
    "</function></tool_call>{% endfor %}<|end|>{% endfor %}<|start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}</think>{% endif %}"
)
# As Gemma 4's: results are inside the model's turn, and text that came with the calls follows them and ends that turn.
GEMMA = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages if m.role != 'tool' %}<|turn>{{ m.role }}\n"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
    """{% for key, value in c.function.arguments | items %}{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>"""
    "{% endfor %}{% for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}"
    "<|tool_response>{{ r.content }}<tool_response|>{% endfor %}{% endfor %}"
    "{% if m.content %}{{ m.content }}<turn|>{% endif %}{% endfor %}{% if messages[-1].role != 'tool' %}<|turn>model\n"
    "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)
# As Granite 3.1's and Phi-4-mini's: neither writes anything of a call.
GRANITE = (
    "{% if tools %}Use <|tool_call|> and a list. {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start_of_role|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}<|start_of_role|>assistant:"
)
PHI = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% if m.tools %}{{ '<|tool|>' + m.tools + '<|/tool|>' }}{% endif %}<|end|>{% endfor %}[assistant]"
)
# As Ministral 3's: reasoning is a part of the content, turns alternate, and none is empty.
MINISTRAL = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') or not m.content %}{{ raise_exception('bad turn') }}{% endif %}"
    "{% endfor %}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '[THINK]' + part.thinking + '[/THINK]' if part.thinking else part.text }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}"
)
