"""The bodies of vLLM's /v1/load_lora_adapter and /v1/unload_lora_adapter."""

from foredraft_router.entrypoints.http.dialect import JsonBody

# What these bodies call the fields that errors name otherwise.
LORA_FIELDS = {"name": "lora_name", "path": "lora_path", "replace": "load_inplace"}


class UnloadLoraBody(JsonBody):
    lora_name: str


class LoadLoraBody(UnloadLoraBody):
    lora_path: str
    load_inplace: bool = False
