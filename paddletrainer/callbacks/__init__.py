"""All that happens around an update: the flow of logs and saves, displays, trackers and extensions."""
