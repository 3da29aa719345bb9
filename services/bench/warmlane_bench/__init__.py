"""Puts load on a server and measures it, as an ordinary client."""
