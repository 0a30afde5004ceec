"""Has a loaded target and its MTP head draft a chain, without a verifier."""

import torch

from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.hidden_states.assistant import AssistantProposer
from foredraft_drafter.hidden_states.loading import load_hidden_state_proposer
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import final_hidden_states, read_hidden_state_spec
from foredraft_engine.proposer import DraftRequest, StoredHiddenStates
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SequenceData
from foredraft_engine.step import LinearBlocks
from support.hidden_state_feed import CHAIN


def assert_drafts_as(plain, target, folder, make_backend, prompts, tolerance, depth=3):
    """Every row of every level must have the `plain` head's logits for its path."""
    config, is_own = ModelConfig.read(target), folder == target
    spec = final_hidden_states(config) if is_own else read_hidden_state_spec(folder, config)
    size = LinearBlocks(config.cache, 64).count
    runner = Runner(target, make_backend(), size * len(prompts), hidden_states=spec)
    if is_own:
        proposer = load_hidden_state_proposer(folder, target, make_backend(), 512)
    else:
        proposer = AssistantProposer(folder, runner)
    tables = [LinearBlocks(config.cache, 64, at * size) for at in range(len(prompts))]
    segments = [table.segment(tokens[:-1], 0, 1) for table, tokens in zip(tables, prompts, strict=True)]
    runner.forward(segments)
    requests = [
        DraftRequest(
            at,
            SequenceData(list(tokens), 1, SamplingParams(temperature=0), b""),
            depth,
            hidden_states=StoredHiddenStates(
                len(tokens) - 1, one.blocks, runner.read_hidden_states, one.window_blocks
            ),
        )
        for at, (tokens, one) in enumerate(zip(prompts, segments, strict=True))
    ]
    draft_runner, rows = (proposer.drafter if is_own else proposer).runner, []
    predict = draft_runner.predict

    def recording(*arguments):
        prediction = predict(*arguments)
        rows.extend(prediction.logits.cpu().clone())
        return prediction

    draft_runner.predict = recording
    expected = []
    for tokens, draft in zip(prompts, proposer.propose(requests, CHAIN), strict=True):
        paths = [[]]
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            paths.append([*paths[parent + 1], token])
        assert max(map(len, paths)) == depth
        expected += [plain.follow(tokens, paths[parent + 1])[-1] for parent in set(draft.parents)]
    ours = torch.stack(rows).nan_to_num(neginf=0)
    for one in torch.stack(expected).nan_to_num(neginf=0):
        error = float((ours - one).norm(dim=1).min() / one.norm())
        assert error < tolerance, error
