"""`watch`: unattended cameras, with rules, alerts and storage."""
