"""Who a caller is and which models it may use, and how that changes when the config does."""
