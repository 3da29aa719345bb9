"""The thread that runs steps, and what watches over its cores and its progress."""
