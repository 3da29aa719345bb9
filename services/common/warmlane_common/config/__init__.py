"""The config file: its settings, how it is loaded and checked, and how it is watched."""
