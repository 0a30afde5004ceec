import psutil
import pytest

from foredraft_common.model_files import locate
from support.processes import LARGE, Cluster, run_json


@pytest.mark.full
@pytest.mark.timeout(600)
def test_two_ranks_answer_rightly_with_half_the_weights_each():
    weights = (locate(LARGE, weights=True) / "model.safetensors").stat().st_size
    with Cluster(LARGE, "--tp=2", "--device=cpu", "--kv-cache-tokens=512") as cluster:
        question = "What is the capital of France?"
        answer = run_json(
            "generate", question, f"--address={cluster.address}", "--temperature=0", "--max-tokens=8"
        )
        assert answer["text"].startswith("The capital of France is Paris")
        verifier = psutil.Process(cluster.member("verifier").pid)
        ranks = [one for one in verifier.children(recursive=True) if "RankActor" in " ".join(one.cmdline())]
        # The verifier has the same libraries loaded, and no weights.
        baseline = verifier.memory_info().rss
        shares = [(rank.memory_info().rss - baseline) / weights for rank in ranks]
        print("shares of the weights:", shares, answer)
        assert baseline < 0.2 * weights
        assert shares == pytest.approx([0.5, 0.5], abs=0.1)
