"""Admission, routing and failover: which worker runs each job."""
