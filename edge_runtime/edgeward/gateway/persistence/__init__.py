"""The state that survives a restart: the database, snapshots, the journal and the outbox."""
