"""Model families, each written once over a back end's operations."""

from foredraft_engine.models.llama import Llama

FAMILIES = {"LlamaForCausalLM": Llama}
