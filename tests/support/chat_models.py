"""Chat templates that use what Qwen3's and Llama 3's do, and chats to put through them."""

HERMES = """
{%- if tools %}
<|im_start|>system
Tools:
  {% for tool in tools %}
{{ tool | tojson }}
  {% endfor %}
Call one inside <tool_call></tool_call>.<|im_end|>
{% endif %}
{% for message in messages %}
  {% if message.role == 'system' and not message.content %}{% continue %}{% endif %}
  {% if message.content == 'refuse' %}{{ raise_exception('no such luck') }}{% endif %}
<|im_start|>{{ message.role }}
{% generation %}{{ message.content.split('</think>')[-1].replace('/quiet', '') }}{% endgeneration %}
  {% for call in message.tool_calls %}
<tool_call>{{ call.function.name }}
    {%- for name, value in call.function.arguments.items() %} {{ name }}={{ value | tojson }}{% endfor -%}
</tool_call>
  {% endfor %}
<|im_end|>
{% endfor %}
<|im_start|>assistant
{% if enable_thinking is true %}<think>
{% elif enable_thinking is false %}<think></think>
{% endif %}
"""
LLAMA = """{{ bos_token }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=4) }}{{ tool | tojson(ensure_ascii=true) }}{% endfor %}
{% for message in messages %}
<|start_header_id|>{{ message.role }}<|end_header_id|>{{ message.content | trim }}
  {%- for call in message.tool_calls %}
    {%- if not loop.first %}{{ raise_exception('one call a turn') }}{% endif -%}
{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}
  {%- endfor %}{{ eos_token }}
{% endfor %}
<|start_header_id|>assistant<|end_header_id|>"""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Météo <now> & 'later'",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/city"}},
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"city": {"enum": ["Oslo", "São Paulo"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments):
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}


_ODD = "  a<b> [x] <|not_a_token|> \ufdd0<\ufdd0\ufdd0 {{ 7*7 }}\r\n你好 😀\n\n"
_CALLED = [user("Cold?"), assistant("", tool_calls=[call("weather", {"city": "São Paulo"})])]
_THOUGHT = [user("a"), assistant("<think>hm</think>b"), user("c")]
CHATS = {  # name: (template, or None for SmolLM2's; messages; tools; template keywords)
    "plain": (None, [user("Why is the sky blue?")], None, {}),
    "turns": (
        None,
        [{"role": "system", "content": "Be brief."}, user("\nHi"), assistant("Yo "), user("")],
        None,
        {},
    ),
    "odd text": (None, [user(_ODD)], None, {}),
    "tools": (HERMES, [*_CALLED, {"role": "tool", "content": "-3"}], [WEATHER, CLOCK], {}),
    "thinking": (HERMES, _THOUGHT, None, {"enable_thinking": True}),
    "own BOS": (LLAMA, [user(_ODD)], [WEATHER], {}),
}
