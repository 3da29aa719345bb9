"""TGI's and OpenAI's HTTP APIs, translated to the public gRPC API."""
