"""What a model needs in order to be split over processes."""
