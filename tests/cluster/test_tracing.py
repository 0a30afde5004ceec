import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from foredraft.requests import build_request
from foredraft_proto.v1 import generation_pb2_grpc
from support.processes import Cluster, wait_until


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for batch in request.resource_spans:
            service = next(
                one.value.string_value for one in batch.resource.attributes if one.key == "service.name"
            )
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def test_a_callers_trace_runs_through_all_three_services(target):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    environment = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "100"}
    traces, parent = ("1" * 32, "2" * 32), "3" * 16
    settings = {"max_tokens": 30, "ignore_eos": True}
    try:
        with Cluster(
            target, "--draft", target, "--draft-tokens=4", "--threads=1", env=environment
        ) as cluster:
            headers = [{"traceparent": f"00-{trace}-{parent}-01"} for trace in traces]
            body = {"prompt": "private", **settings}
            httpx.post(
                f"{cluster.url}/v1/completions", json=body, headers=headers[0], trust_env=False, timeout=60
            )
            with grpc.insecure_channel(cluster.address) as channel:
                stub = generation_pb2_grpc.GenerationServiceStub(channel)
                stub.Generate(
                    build_request("private", settings), metadata=list(headers[1].items()), timeout=60
                )
            wait_until(lambda: len(collector.spans) == 6)
    finally:
        server.stop(None)
    for trace in traces:
        children = {
            span.parent_span_id.hex(): (name, span)
            for name, span in collector.spans
            if span.trace_id.hex() == trace
        }
        above, chain = parent, []
        while above in children:
            service, span = children[above]
            chain.append((service, span.name))
            above = span.span_id.hex()
        assert chain == [
            ("foredraft-router", "generate"),
            ("foredraft-verifier", "decode"),
            ("foredraft-drafter", "draft"),
        ]
    assert "private" not in str(collector.spans)
