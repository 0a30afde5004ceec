from types import SimpleNamespace

from prometheus_client import CollectorRegistry

from foredraft.rules import SamplingRules
from foredraft_drafter import model_desk
from foredraft_drafter.streams import VerifierStream
from foredraft_engine.proposer import Effort
from foredraft_proto.internal import drafter_pb2
from support.rig import SteadyCosts, draft_model, random_tokens


def test_working_ahead_ends_when_the_verifiers_step_should(target, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(model_desk, "time", clock)
    proposer, replies = draft_model(target, costs=SteadyCosts({1: 0.004, 16: 0.006})), []
    desk = model_desk.ModelDesk(proposer, lambda keys, source: None, lambda work: work(), CollectorRegistry())
    effort = Effort(10, 20, [0.6], first_guess_chances=[0.5] * 2, later_guess_chances=[0.1] * 2)
    start = {"prompt_length": 9, "rules": SamplingRules(temperature=0).to_proto()}
    update = {"session_id": 1, "start": start, "new_token_ids": random_tokens(9), "max_depth": 8}
    message = drafter_pb2.DraftRequest(batch_id=1, updates=[update], effort=effort.to_proto())
    desk.receive(VerifierStream(True, replies.append), message)

    now = 100
    assert desk.step()
    assert replies[0].batch_id == 1
    now = 110
    assert not desk.step()
    now = 105
    assert desk.step()
