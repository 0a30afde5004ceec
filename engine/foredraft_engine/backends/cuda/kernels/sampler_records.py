"""Where the sampling kernels find each field of a `sampling.RECORD`, in words."""

import triton.language as tl

from foredraft_engine import sampling


def _offset(name: str) -> tl.constexpr:
    assert sampling.RECORD.fields
    return tl.constexpr(sampling.RECORD.fields[name][1] // 4)


ROW = _offset("row")
INDEX = _offset("index")
SEED = _offset("seed")
GUESSES = _offset("guesses")
LOGPROBS = _offset("logprobs")
FILTERED = _offset("filtered")
TOP_K = _offset("top_k")
HISTORY_AT = _offset("history_at")
HISTORY_LENGTH = _offset("history_length")
PROMPT_LENGTH = _offset("prompt_length")
PATH_AT = _offset("path_at")
PATH_LENGTH = _offset("path_length")
BIAS_AT = _offset("bias_at")
BIAS_LENGTH = _offset("bias_length")
ALLOWED_AT = _offset("allowed_at")
ALLOWED_LENGTH = _offset("allowed_length")
TEMPERATURE = _offset("gpu_temperature")
TOP_P = _offset("gpu_top_p")
MIN_P_GAP = _offset("gpu_min_p_gap")
REPETITION = _offset("repetition_penalty")
PRESENCE = _offset("presence_penalty")
FREQUENCY = _offset("frequency_penalty")
RECORD = tl.constexpr(sampling.RECORD_WORDS)
