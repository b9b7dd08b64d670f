"""The default optimizer and the learning-rate schedules."""
