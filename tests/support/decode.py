"""Calls a verifier as a router would."""

import queue
from contextlib import contextmanager

import grpc

from foredraft.status import unpack_error
from foredraft_proto.internal import verifier_pb2, verifier_pb2_grpc


@contextmanager
def decode_stream(address, *requests):
    """Starts the requests, with call ids from 0, and yields the verifier's messages."""
    commands = queue.SimpleQueue()
    commands.put(
        verifier_pb2.DecodeRequest(requests=[one | {"call_id": at} for at, one in enumerate(requests)])
    )
    with grpc.insecure_channel(address) as channel:
        call = verifier_pb2_grpc.VerifierServiceStub(channel).Decode(iter(commands.get, None), timeout=60)

        def acknowledging():
            for message in call:
                yield message
                if message.wants_ack:
                    commands.put(verifier_pb2.DecodeRequest(ack=True))

        try:
            yield acknowledging()
        finally:
            commands.put(None)


def decode(address, request):
    """Returns one sequence's responses, up to its end or its hand-over."""
    responses = []
    with decode_stream(address, request) as messages:
        for response in (one for message in messages for one in message.responses):
            if response.error:
                raise unpack_error(response.error)
            responses.append(response)
            if response.finish_reason or response.HasField("handover"):
                return responses
    raise AssertionError("the stream ended early")
