"""Each tenant's budgets: whether a request fits them, and what it has used."""
