"""gRPC settings for every connection, be it from a client or between pods. Internal."""

import grpc

# What a caller sees when its peer dies or shuts down.
BROKEN_CONNECTION = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)

_MAX_MESSAGE_BYTES = 32 << 20
SIZE_OPTIONS = (
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
)
# Pings find a peer that froze or vanished without closing its connection.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
CHANNEL_OPTIONS = (
    *SIZE_OPTIONS,
    *KEEPALIVE_OPTIONS,
    # The default back-off grows to two minutes, long after a restarted peer is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    # A proxy set for downloads must not get calls meant for a neighbour.
    ("grpc.enable_http_proxy", 0),
)
