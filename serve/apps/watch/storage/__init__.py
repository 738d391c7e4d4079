"""`watch`'s storage: events, snapshots, clips and training frames."""
