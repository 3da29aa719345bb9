"""One module for each command of `warmlane`: its flags and what it prints."""
