"""The plain data that the other packages exchange: sequences, plans and their results."""
