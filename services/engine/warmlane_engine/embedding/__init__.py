"""What an engine does differently when its model embeds or reranks instead of generating."""
