"""The gateway's side of signed orders: verification, bundle installation, rollback and shadow runs."""
