"""The router: it admits requests, chooses an engine and streams the answer back."""
