"""What every primitive shares."""
