import re
from pathlib import Path

import pytest

from foredraft import Client
from foredraft_common.model_files import locate
from foredraft_engine.config import ModelConfig
from support.processes import LARGE, SMALL, Cluster

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]
KV_TOKENS = 2048
QUESTION = [{"role": "user", "content": "Write a Python function that counts the vowels in a string."}]


@pytest.fixture(scope="module")
def real():
    locate(LARGE, weights=True)
    with Cluster(LARGE, "--draft", SMALL, f"--kv-cache-tokens={KV_TOKENS}") as cluster:
        yield cluster


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_real_pair_gives_the_plain_answer_in_far_fewer_steps(real, temperature):
    with Client(real.address) as client:
        fast, plain = (
            client.generate(
                QUESTION, max_tokens=96, temperature=temperature, seed=1, logprobs=2, speculation=mode
            )
            for mode in ("auto", "off")
        )
    assert "def " in fast.text
    assert fast.choices == plain.choices
    assert fast.speculation.steps < plain.speculation.steps / 2


def test_the_verifier_needs_its_weights_its_pool_and_under_a_gigabyte_more(real):
    with Client(real.address) as client:
        client.generate([100] * (KV_TOKENS - 8), ignore_eos=True)
        client.generate(QUESTION, n=32, max_tokens=8)
    folder = locate(LARGE, weights=True)
    weights = (folder / "model.safetensors").stat().st_size
    pool = KV_TOKENS * ModelConfig.read(folder).kv_bytes_per_token
    status = Path(f"/proc/{real.member('verifier').pid}/status").read_text()
    assert weights + pool < int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 < weights + pool + 1e9
