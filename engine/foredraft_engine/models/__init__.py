"""The model families. Only `loader`, `expert_reader` and `unpacker` need torch."""

from foredraft_engine.models.decoder import Decoder
from foredraft_engine.models.gemma3 import Gemma3
from foredraft_engine.models.gemma4 import Gemma4
from foredraft_engine.models.gpt_oss import GptOss
from foredraft_engine.models.granite_moe import GraniteMoe
from foredraft_engine.models.llama import Llama
from foredraft_engine.models.mistral import Mistral
from foredraft_engine.models.mixtral import Mixtral
from foredraft_engine.models.phi3 import Phi3
from foredraft_engine.models.qwen2 import Qwen2
from foredraft_engine.models.qwen3 import Qwen3
from foredraft_engine.models.qwen3_5 import Qwen35
from foredraft_engine.models.qwen3_5_moe import Qwen35Moe
from foredraft_engine.models.qwen3_moe import Qwen3Moe

FAMILIES: tuple[type[Decoder], ...] = (
    *(Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe),
    *(Gemma3, Gemma4, GptOss, GraniteMoe, Phi3),
)
