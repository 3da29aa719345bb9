"""The usage ledger, the budgets that rest on it, and its reports."""
