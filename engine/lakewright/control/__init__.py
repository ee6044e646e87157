"""The control database holds leases, the run ledger and alerts. Losing it loses history, never rows."""
