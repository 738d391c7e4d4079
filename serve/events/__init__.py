"""The event engine behind `detect --track`, `search`, `watch` and the demo.

FrameSample ─▶ EventEngine (TrackedObject, rules/) ─▶ EventBuilder ─▶ Event ─▶ store, table, report
"""
