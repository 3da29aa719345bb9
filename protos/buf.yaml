version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  ignore_only:
    # Generate and GenerateStream take the same request on purpose.
    RPC_REQUEST_RESPONSE_UNIQUE:
      - warmlane/v1/inference.proto
    RPC_REQUEST_STANDARD_NAME:
      - warmlane/v1/inference.proto
breaking:
  use:
    - FILE
