"""The forms in which `warmlane usage` shows a report."""
