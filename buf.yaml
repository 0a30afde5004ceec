version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The directory names the Python package, which must not be a generic one.
    - PACKAGE_DIRECTORY_MATCH
  ignore_only:
    # Pods agree on a version in their handshake.
    PACKAGE_VERSION_SUFFIX:
      - proto/foredraft_proto/internal
    # Generate and GenerateStream take the same request.
    RPC_REQUEST_RESPONSE_UNIQUE:
      - proto/foredraft_proto/v1/generation.proto
      # A router passes Cancel on to the verifiers as it is.
      - proto/foredraft_proto/internal
    RPC_REQUEST_STANDARD_NAME:
      - proto/foredraft_proto/v1/generation.proto
breaking:
  use:
    - FILE
  ignore:
    # Guarded by the version handshake instead.
    - proto/foredraft_proto/internal
