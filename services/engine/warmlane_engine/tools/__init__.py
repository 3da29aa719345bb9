"""Shows a model its tools, and reads its calls."""
