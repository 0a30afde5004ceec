import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system must come first') }}{% endif %}"
    "<|header|>{{ m.role }}\n{{ m.content | trim }}</s>{% endfor %}<|header|>assistant\n"
)


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    """Like Llama's: spaces as U+2581, byte fallback, and a BOS from the tokenizer and the template alike."""
    special = ["<unk>", "<s>", "</s>", "<|header|>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁Good", "▁morning", "▁to", "▁you"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(special)
    folder = tmp_path_factory.mktemp("sentencepiece")
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder
