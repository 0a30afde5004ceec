"""Standard gRPC health checks, as a probe makes them."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc


def is_serving(address, service="", seconds=10):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=seconds)
    return answer.status == health_pb2.HealthCheckResponse.SERVING
