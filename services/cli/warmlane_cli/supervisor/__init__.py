"""`warmlane up`: starts, places, restarts and replaces the services of one machine."""
