"""The control database: leases and the run ledger. Losing it loses history, never rows."""
