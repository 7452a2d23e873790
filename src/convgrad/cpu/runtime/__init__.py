"""Programs: how one is written down, set up for a call's sizes, and run on a host's threads."""
