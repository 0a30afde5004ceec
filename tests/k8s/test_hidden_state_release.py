"""A release whose drafter reads hidden states, on a real control plane."""

import shutil

import pytest

from support.hidden_state_drafters import save_wheel_drafter, save_wheel_target, wheel


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_drafter_named_by_its_branch_is_pinned_and_pulls_hidden_states_from_another_pod(release, models):
    target = save_wheel_target(models / "wheel")
    repository, commit = models / "hub/models--acme--dflash", "c" * 40
    shutil.copytree(save_wheel_drafter(models / "dflash", target), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    release.apply(
        model={"name": "/models/wheel", "kvCacheDtype": "int8"},
        draftModel={"name": "acme/dflash"},
        verifier={"args": ["--device=cpu", "--threads=1", "--draft-tokens=4", "--no-lookup"]},
    )
    release.settle()
    assert list(release.get("configmaps/chat-commits")["data"].values()) == [commit]
    with release.client() as client:
        prompt, settings = wheel(40, 200), {"max_tokens": 41, "temperature": 0}
        release.wait(lambda: client.generate(prompt, **settings).speculation.accepted == 32, 60)
        assert client.generate(prompt, **settings).token_ids == wheel(40, 241)[200:]
    assert release.metrics(release.pods("verifier")[0])("kv_bytes_total", tier="features") > 0
