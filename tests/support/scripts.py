"""Models that say what a test wants, in the chat templates of several families."""

from tokenizers import AddedToken, Tokenizer

from foredraft_drafter.lookup import LookupProposer
from support.rig import Rig
from support.tiny_models import EOS, save_model

_TURNS = """{% for m in messages %}<|start|>{{ m.role }}{{ m.tool_call_id or '' }}
{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}<|end|>{% endfor %}"""
_TOOLS = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
_FIELDS = """{"name": "{{ c.function.name }}", "KEY": {{ dict(c.function.arguments.items()) | tojson }}}"""
_OPENING = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_THINKING = "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
_GRANITE = """{% if tools %}<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }} Use <|tool_call|>.
<|end|>{% endif %}{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end|>
{% endfor %}<|start_of_role|>assistant<|end_of_role|>"""
_TAGS = """<tool_call><function={{ c.function.name }}>{% for key, value in c.function.arguments.items() %}\
<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"""
_GEMMA = """{% if m.reasoning_content %}<|channel>thought {{ m.reasoning_content }}<channel|>{% endif %}\
<|tool_call>call:{{ c.function.name }}{ {%- for key, value in c.function.arguments.items() %}\
{{ key }}:<|"|>{{ value }}<|"|>,{% endfor %}}<tool_call|>"""
_HARMONY = """<|start|>system<|message|>Effort {{ reasoning_effort }}<|end|>{% for m in messages %}\
{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}\
{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}\
<|start|>assistant to=functions.{{ c.name }}<|channel|>commentary<|message|>\
{{ c.arguments | tojson }}<|call|>\
{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"""

# The template, the added tokens, and whether those are control tokens.
FAMILIES = {
    "hermes": (
        _TOOLS + _TURNS.replace("CALL", f"<tool_call>{_FIELDS}</tool_call>") + _OPENING + _THINKING,
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        False,
    ),
    "llama3": (
        "<|start_header_id|>"
        + _TOOLS
        + _TURNS.replace("CALL", _FIELDS.replace("KEY", "parameters"))
        + _OPENING,
        ["<|python_tag|>", "<|start_header_id|>"],
        True,
    ),
    "mistral": (
        _TOOLS + _TURNS.replace("CALL", f"[TOOL_CALLS][{_FIELDS}]{_NINE}") + _OPENING,
        ["[TOOL_CALLS]"],
        True,
    ),
    "granite": (_GRANITE, ["<|tool_call|>", "<|start_of_role|>", "<|end_of_role|>"], True),
    "function_tags": (
        _TOOLS + _TURNS.replace("CALL", _TAGS) + _OPENING + _THINKING,
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        False,
    ),
    "gemma": (
        _TOOLS + _TURNS.replace("CALL", _GEMMA) + _OPENING,
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
        True,
    ),
    "harmony": (
        _TOOLS + _HARMONY,
        ["<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|end|>"],
        True,
    ),
    "unknown": (_TOOLS + _TURNS.replace("CALL", "<invoke {{ c.function.name }}>") + _OPENING, [], False),
}


def save_family(folder, family):
    """A tiny random model. `plain` has a template that knows nothing of tools."""
    save_model(folder, vocab_size=272, max_position_embeddings=8000)
    if family == "harmony":
        # There, <|end|> ends only a message.
        for file in folder.glob("*token*.json"):
            file.write_text(file.read_text().replace("<|end|>", "<|return|>"))
    if family != "plain":
        template, added, special = FAMILIES[family]
        (folder / "chat_template.jinja").write_text(template.replace("KEY", "arguments"))
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens([AddedToken(text, special=special, normalized=False) for text in added])
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Actor(Rig):
    """Says its `line` while it has one. The prompts that it gets are in `prompts`."""

    def __init__(self, folder):
        super().__init__(folder, lookup=LookupProposer(), k=6, blocks=1000)
        self.tokenizer, self.line, self.prompts = (
            Tokenizer.from_file(str(folder / "tokenizer.json")),
            None,
            [],
        )
        execute, add = self.runner.execute, self.verifier.add

        def recite(segments, sampler_inputs):
            choices = execute(segments, sampler_inputs)
            if self.line is not None:
                tokens = [*self.tokenizer.encode(self.line).ids, *[EOS] * 100]
                choices.table[:, 0] = [tokens[index] for index in sampler_inputs.records["index"]]
            return choices

        def note(request):
            prompt = request.seq_data.tokens[: request.seq_data.prompt_length]
            self.prompts.append(self.tokenizer.decode(prompt, skip_special_tokens=False))
            add(request)

        self.runner.execute, self.verifier.add = recite, note
