"""`search`: find the events in recordings while decoding as few frames as possible.

recording ─▶ segments ─▶ sampling and detection ─▶ tracker and event engine ─▶ snapshots and clips
                         └ here or on a cluster ┘
"""
