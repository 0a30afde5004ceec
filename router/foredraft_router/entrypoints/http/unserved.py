"""The fields of OpenAI's, vLLM's and SGLang's chat and completion requests that have no counterpart here."""

from typing import Any

# The values with which a client leaves a feature off.
OFF: tuple[Any, ...] = (False, "", [], {})

IGNORED = frozenset(
    {
        # Records and accounts.
        *("user", "metadata", "store", "service_tier", "safety_identifier", "custom_labels"),
        *("request_id", "rid", "session_id", "return_cached_tokens_details", "return_spec_tokens_details"),
        # Hints for speed, caching and placement.
        *("prediction", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        *("stream_interval", "stream_reasoning", "include_obfuscation", "guided_decoding_backend"),
        *("kv_transfer_params", "ec_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room"),
        *("data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank", "disagg_local_prefill"),
        # Only other models, tokenizers or routes read these.
        *("verbosity", "task", "spaces_between_special_tokens", "return_token_offsets", "return_mm_kwargs"),
        # Details of features that are refused when they are on.
        *("length_penalty", "early_stopping", "custom_params"),
        *("sampling_logprobs_mode", "return_flat_raw_top_logprobs_b64"),
        *("routed_experts_prompt_start", "routed_experts_start_len"),
        *("mm_processor_kwargs", "media_io_kwargs", "images_config", "video_config"),
        *("max_dynamic_patch", "min_dynamic_patch", "use_audio_in_video"),
    }
)

# Each is refused, unless it has one of these values.
UNSERVED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "moderation", "suffix", "prompt_embeds", "input_ids", "chat_template"), OFF),
    **dict.fromkeys(("use_beam_search", "allowed_token_ids", "bad_words", "logprob_token_ids"), OFF),
    **dict.fromkeys(
        ("stop_regex", "repetition_detection", "watermarking", "lora_path", "session_params"), OFF
    ),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "vllm_xargs"), OFF),
    **dict.fromkeys(("guided_grammar", "guided_whitespace_pattern", "structural_tag", "ebnf"), OFF),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_meta_info"), OFF),
    **dict.fromkeys(("return_input_ids_in_sglext", "return_output_ids_in_sglext"), OFF),
    **dict.fromkeys(("return_sampling_mask", "return_flat_raw_output_top_logprobs"), OFF),
    "modalities": ([], ["text"]),
    "separate_reasoning": (True,),
    "thinking_token_budget": (-1,),
    "truncation_side": ("left",),
    "watermark": ({}, {"enabled": False}),
    # Even an empty object asks for a search.
    "web_search_options": (),
}
