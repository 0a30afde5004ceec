"""What the tests of adapters in a cluster share."""

import grpc
import httpx

from foredraft.requests import build_request
from foredraft.status import from_rpc_error
from foredraft_engine.lora_limits import LoraLimits
from foredraft_proto.v1.generation_pb2_grpc import GenerationServiceStub
from support.rig import Rig

# Loading the certificates costs more than a call.
_OPTIONS = {"timeout": 30, "trust_env": False, "verify": httpx.create_ssl_context()}


def lora_rig(folder, max_loras=2, max_lora_rank=8, **options):
    return Rig(folder, lora=LoraLimits(max_loras, max_lora_rank) if max_loras else None, **options)


def get(url, path, **headers):
    return httpx.get(url + path, headers=headers, **_OPTIONS)


def post(url, path, body, **headers):
    return httpx.post(url + path, json=body, headers=headers, **_OPTIONS)


def resume(address, prompt, settings, answer, received):
    """The rest of an answer's tokens, as a client that has `received` of them asks for it."""
    request = build_request(prompt, settings | {"model": answer.model})
    request.resume.fingerprint = answer.fingerprint
    request.resume.choices.add(token_ids=answer.token_ids[:received])
    with grpc.insecure_channel(address) as channel:
        try:
            return list(GenerationServiceStub(channel).Generate(request, timeout=30).choices[0].token_ids)
        except grpc.RpcError as failure:
            raise from_rpc_error(failure) from None
