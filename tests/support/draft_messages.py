"""A verifier's messages to a drafter, written a session at a time."""

from foredraft_proto.internal import drafter_pb2


def draft_request(sessions=(), **fields):
    """A session has a `SessionUpdate`'s fields, and may have `new_token_ids` and `max_depth`."""
    message = drafter_pb2.DraftRequest(**fields)
    for session in map(dict, sessions):
        tokens = session.pop("new_token_ids", ())
        message.session_ids.append(session["session_id"])
        message.token_counts.append(len(tokens))
        message.token_ids.extend(tokens)
        message.max_depths.append(session.pop("max_depth", 0))
        if len(session) > 1:
            message.updates.add(**session)
    return message
