"""The links to engines, the choice of one for each job, and failover when one is lost."""
