"""What an engine does differently when its model embeds text instead of generating it."""
