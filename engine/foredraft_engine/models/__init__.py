"""The model families. They share `decoder`. Only it, `loader` and `unpacker` need torch."""

from foredraft_engine.models.llama import LLAMA
from foredraft_engine.models.mistral import MISTRAL
from foredraft_engine.models.qwen2 import QWEN2
from foredraft_engine.models.qwen3 import QWEN3

FAMILIES = {family.architecture: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3)}
