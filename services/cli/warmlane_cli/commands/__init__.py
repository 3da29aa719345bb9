"""The commands of `warmlane`: their flags and what they print.

`--help` imports every module here, so each imports anything slow inside its functions.
"""
