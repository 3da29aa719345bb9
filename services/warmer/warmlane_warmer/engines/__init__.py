"""The warmer's work on engines: warming them up, learning from them and shadowing."""
