"""Translates llama.cpp's GBNF into llguidance's Lark."""
