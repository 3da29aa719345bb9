"""Decides who computes next. Plain Python over plain data: no backend, no I/O, no clock."""
