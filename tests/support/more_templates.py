"""Small chat templates that write calls in the ways of more families than `TEMPLATES` has."""

_BAR = "\uff5c"
_CALLS = "{% for call in m.tool_calls %}{% set c = call.function %}{% set n = loop.index0 %}"
_EACH = "{% for k, v in c.arguments | items %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_JSON = "{{ c.arguments | tojson }}"
_END = "{% endfor %}"
_NL = "{{ '\\n' }}"
_COMMA = "{{ ', ' if not loop.last }}"
_TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}"
_SHORT_IDS = "{{ raise_exception('An id has nine characters.') if call.id | length != 9 }}"
_NESTED = (
    "{% macro tag(k, v) %}]<]minimax[>[<{{ k }}>{% if v is mapping %}"
    "{% for key, x in v | items %}{{ tag(key, x) }}{% endfor %}"
    "{% elif v is sequence and v is not string %}{% for x in v %}{{ tag('item', x) }}{% endfor %}"
    "{% else %}" + _VALUE + "{% endif %}]<]minimax[>[</{{ k }}>{% endmacro %}"
)


def _template(calls, *, head=_TOOLS, thought=("", ""), text="{{ m.content }}"):
    reasoning = "{% if m.reasoning_content %}{{ m.reasoning_content }}{% endif %}"
    reasoning = reasoning.replace("{{", thought[0] + "{{").replace("}}", "}}" + thought[1])
    return (
        head + "{% for m in messages %}<|im_start|>{{ m.role }}" + _NL
        + "{% if m.role != 'assistant' %}{{ m.tool_call_id }}{{ m.content }}{% else %}"
        + (reasoning if thought[0] else "")
        + "{% if m.content %}" + text + "{% endif %}{% if m.tool_calls %}" + calls
        + "{% endif %}{% endif %}<|im_end|>{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant" + _NL + "{% endif %}"
    )  # fmt: skip


def _deepseek(name):
    return f"<{_BAR}tool▁{name}{_BAR}>"


_DSML = f"{_BAR}DSML{_BAR}"
_THINK = ("<think>", "</think>")
MORE_TEMPLATES = {
    "mistral list": _template(
        f'[TOOL_CALLS][{_CALLS}{_SHORT_IDS}{{"name": "{{{{ c.name }}}}", "arguments": {_JSON}, '
        f'"id": "{{{{ call.id }}}}"}}{_COMMA}{_END}]'
    ),
    "mistral ids": _template(
        f"{_CALLS}[TOOL_CALLS]{{{{ c.name }}}}[CALL_ID]{{{{ call.id }}}}[ARGS]{_JSON}{_END}",
        thought=("[THINK]", "[/THINK]"),
    ),
    "deepseek without tools": _template(
        f"{_deepseek('calls▁begin')}{_CALLS}{_deepseek('call▁begin')}function{_deepseek('sep')}"
        f"{{{{ c.name }}}}\n```json\n{_JSON}\n```{_deepseek('call▁end')}"
        f"{{{{ '\\n' if not loop.last }}}}{_END}{_deepseek('calls▁end')}",
        head="",
    ),
    "deepseek marked types": _template(
        f'<{_DSML}calls>\n{_CALLS}<{_DSML}invoke name="{{{{ c.name }}}}">\n{_EACH}'
        f'<{_DSML}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">{_VALUE}'
        f"</{_DSML}parameter>\n{_END}</{_DSML}invoke>\n{_END}</{_DSML}calls>",
        thought=_THINK,
    ),
    "glm": _template(
        f"{_CALLS}<tool_call>{{{{ c.name }}}}{_EACH}<arg_key>{{{{ k }}}}</arg_key>\n"
        f"<arg_value>{_VALUE}</arg_value>{_END}</tool_call>{_END}",
        thought=_THINK,
    ),
    "kimi": _template(
        f"<|calls_begin|>{_CALLS}<|call_begin|>functions.{{{{ c.name }}}}:{{{{ n }}}}"
        f"<|arguments|>{_JSON}<|call_end|>{_END}<|calls_end|>"
    ),
    "minimax nested": _template(
        f'<calls>{_CALLS}]<]minimax[>[<invoke name="{{{{ c.name }}}}">{_EACH}{{{{ tag(k, v) }}}}'
        f"{_END}]<]minimax[>[</invoke>{_END}</calls>",
        head=_NESTED + _TOOLS,
    ),
    "quoted strings": _template(
        f'{_CALLS}<function name="{{{{ c.name }}}}">{_EACH}<param name="{{{{ k }}}}">'
        f"{{% if v is string and '<' in v %}}<![CDATA[{{{{ v }}}}]]>{{% else %}}{_VALUE}"
        f"{{% endif %}}</param>{_END}</function>{_END}"
    ),
    "recipients": _template(
        f"{_CALLS}{{{{ '>>>' if n or m.content }}}}{{{{ c.name }}}}\n{_JSON}{_END}",
        text="all\n{{ m.content }}",
    ),
    "unmarked python": _template(
        f"[{_CALLS}{{{{ c.name }}}}({_EACH}{{{{ k }}}}={{{{ v | tojson }}}}{_COMMA}{_END})"
        f"{_COMMA}{_END}]"
    ),
    "wrapped text": _template(
        f'<|action|>[{_CALLS}{{"n": "{{{{ n }}}}", "tool": "{{{{ c.name }}}}", "input": {_JSON}}}'
        f"{_COMMA}{_END}]<|action_end|>",
        thought=("<|thinking|>", "<|thinking_end|>"),
        text="<|text|>{{ m.content }}<|text_end|>",
    ),
}
KIMI_WITH_IDS = MORE_TEMPLATES["kimi"].replace("functions.{{ c.name }}:{{ n }}", "{{ call.id }}")
NO_CALLS = _template("", head="")
HARMONY = (
    _TOOLS + "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
    "{{ raise_exception('One or the other.') if m.tool_calls and m.content and m.thinking }}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ c.name }}<|channel|>commentary json<|message|>"
    + _JSON
    + "<|call|>{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>"
    "{% endif %}{% endif %}{% endfor %}{# <|constrain|> #}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
