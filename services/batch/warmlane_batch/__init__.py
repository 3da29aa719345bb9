"""Offline jobs: a JSON Lines file of requests in, one of answers out."""
